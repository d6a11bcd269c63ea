"""The GPU example, on two ranks even if they must share a GPU."""

from pathlib import Path


def test_the_digits_train_as_on_the_cpu(on_gpu, monkeypatch):
    def work(comm):
        import train_digits_gpu

        return train_digits_gpu.train(comm)

    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    assert on_gpu(work, 2) == [True, True]
