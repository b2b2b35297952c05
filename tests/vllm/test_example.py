import httpx
import pytest

from tests.vllm.servers import ON_A_CPU, Api, Process, new_prompt, until


@pytest.mark.full
def test_the_example_serves_from_two_prefills_and_two_decoders_and_stops_them(model):
    command = ["examples/vllm/serve.sh", model, *ON_A_CPU]
    with Process(command, 8000, env={"DEVICES": ""}) as example:
        example.ready()
        prompts = [new_prompt() for _ in range(4)]
        texts = [example.text(prompt) for prompt in prompts]
        for port in (8100, 8101):
            assert Api(port).counts()["computed"] == 200
        for port in (8200, 8201):
            assert Api(port).counts()["transferred"] == 198
        assert texts == [Api(8100).alone(prompt) for prompt in prompts]

        example.process.terminate()
        until(lambda: example.process.poll() is not None, 120)
        for port in (8000, 8100, 8101, 8200, 8201):
            with pytest.raises(httpx.ConnectError):
                Api(port).http.get("/health")
