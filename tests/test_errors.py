import errno
import weakref

import pytest

from kvlink import errors


@pytest.mark.parametrize("kind", errors.KVLinkError.__subclasses__())
def test_an_error_from_another_process_keeps_its_kind(kind):
    assert type(errors.rebuild(kind.__name__, "why")) is kind


def test_a_peer_cannot_choose_any_other_exception_or_write_to_the_terminal():
    error = errors.rebuild("SystemExit", "clé\x1b[2J\n")
    assert (type(error), str(error)) == (errors.KVLinkError, "clé\\x1b[2J\\n")


@pytest.mark.parametrize(
    ("cause", "kind", "text"),
    [
        (OSError(errno.EPIPE, "Broken pipe"), errors.LinkError, "Broken pipe"),
        (MemoryError(), errors.CapacityError, "out of memory"),
        (KeyError(3), errors.KVLinkError, "unexpected KeyError"),
    ],
)
def test_any_exception_becomes_a_typed_error_that_keeps_its_cause(cause, kind, text):
    error = errors.typed(cause)
    assert type(error) is kind and text in str(error) and error.__cause__ is cause


def test_a_kept_error_does_not_keep_the_memory_of_the_frames_it_came_through():
    def fail(memory):
        try:
            raise OSError(5, "I/O error")
        except OSError:
            raise errors.LinkError("broke") from None

    memory = {1}
    gone = weakref.ref(memory)
    try:
        fail(memory)
    except errors.LinkError as error:
        kept = errors.typed(error)
    del memory
    assert (gone(), str(kept)) == (None, "broke")
