"""Features in seeded combinations, through each command. test_cluster.py has them on a cluster."""

import random

import pytest
from combinations import check, combination, seeds, write_models


@pytest.mark.parametrize("seed", seeds(4))
def test_a_run(cli, library, seed):
    check(cli, library, seed)


@pytest.mark.parametrize("seed", seeds(1, first=103))
def test_a_run_on_an_older_runtime(cli, library, cache, seed):
    check(cli, library, seed, "--runtime", "onnxruntime==1.20.1")


@pytest.mark.parametrize("seed", seeds(1, first=201))
def test_capacity_and_compare_fail_on_a_fault(cli, library, seed):
    chosen, pick = combination(seed)._replace(as_plan=False), random.Random(seed).choice
    flags = ["--custom-ops", library, "--no-audit", "--intra-threads", 1]
    flags += pick([[], ["--workers", 2], ["--atol", 1e-4]])
    healthy, faulty = (
        write_models(cli.cwd / name, chosen, name)[1] for name in ("clean", chosen.fault)
    )
    searched = cli("capacity", faulty, *flags, "--rate", 900, "-d", 3)
    assert (searched.code, searched.report["capacity"]) == (1, None)
    gate = ["--require", "error<1e-9", "--require", "cosine>0.9999", "-c", 100, "--samples", 4]
    assert cli("compare", f"a={healthy}", f"b={faulty}", *flags, *gate).code == 1
    cli("compare", f"a={healthy}", f"b={healthy}", *flags, *gate).passed()
