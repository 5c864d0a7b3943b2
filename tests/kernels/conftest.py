import pytest


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """It sets Triton's language up again in each call of a helper, which takes most of its time."""
    pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds")
    from triton.runtime.interpreter import InterpretedFunction

    slow = InterpretedFunction.__call__

    def call(function, *arguments, **named):
        if function.fn.__module__.startswith("triton"):
            return slow(function, *arguments, **named)
        return function.rewrite()(*arguments, **named)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)
