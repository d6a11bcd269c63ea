"""The double accepts exactly what the installed CuPy does."""

import inspect
import re

OWN = {"allocate", "enqueue", "graph_launches", "is_in_a_graph", "lane_of", "register"}


def _interface(comm, wanted=None):
    """Each name's value or parameters. CuPy's compiled functions give theirs in the docstring."""
    from cupy.cuda import driver, nccl, runtime

    modules = {"driver": driver, "nccl": nccl, "runtime": runtime, "NcclCommunicator": nccl.NcclCommunicator}
    if wanted is None:
        return {
            (owner, name): value if isinstance(value, int) else list(inspect.signature(value).parameters)
            for owner, module in modules.items()
            for name, value in vars(module).items()
            if (isinstance(value, int) or inspect.isfunction(value) or inspect.isclass(value))
            and name[0] != "_"
            and name not in OWN | {"Path"}
        }
    found = {}
    for owner, name in wanted:
        value = getattr(modules[owner], name)
        if not isinstance(value, int):
            listing = re.match(r"[\w.]+\((.*?)\)", value.__doc__)[1].replace(", NcclConfig config=None", "")
            value = [part.split("=")[0].split()[-1] for part in listing.split(",") if part]
        found[owner, name] = value
    return found


def test_signatures_and_constants_are_cupys(run_ranks, monkeypatch, request):
    with monkeypatch.context() as patch:
        patch.syspath_prepend(request.path.parents[1] / "doubles")
        (ours,) = run_ranks(_interface, 1)
    assert len(ours) > 45 and run_ranks(_interface, 1, list(ours)) == [ours]
