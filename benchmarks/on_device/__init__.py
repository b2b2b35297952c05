"""The contenders of device_compare.py, and the engine that runs beside them."""
