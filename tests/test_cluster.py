"""A real scheduler and three worker processes, all on 127.0.0.1."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import jsonschema
import psutil
import pytest
from builders import doubler
from combinations import check, seeds
from conftest import ROOT, SAMPLES, wait_for, wait_until_measuring
from decoders import encoder_decoder, stream
from distributed import Client, Security

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Dask:
    def __init__(self, folder, scheme="tcp", options=()):
        self.folder, self.options, self.processes = folder, options, {}
        port = free_port()
        self.address = f"{scheme}://127.0.0.1:{port}"
        self.start("scheduler", "scheduler", "--port", port, "--protocol", scheme)
        wait_for(lambda: psutil.Process(self.processes["scheduler"].pid).net_connections())

    def start(self, name, *arguments, **environment):
        command = [sys.executable, "-m", "dask", *map(str, (*arguments, *LOOPBACK, *self.options))]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.processes[name] = subprocess.Popen(
            command, cwd=self.folder, env=os.environ | environment, **quiet
        )

    def add_workers(self, names, security=None):
        for name in names:
            faulty = {"FAULTY_HOST": "1"} if name == "c" else {}
            options = ["--name", name, "--nthreads", 1, "--no-nanny", "--local-directory", name]
            self.start(name, "worker", self.address, *options, **faulty)
        with Client(self.address, security=security) as client:
            client.wait_for_workers(len(self.processes) - 1, timeout=60)

    def engines(self):
        return [
            child for p in self.processes.values() for child in psutil.Process(p.pid).children()
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with Dask(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.add_workers("abc")
        yield cluster


@pytest.mark.oldest
def test_a_clean_run_has_a_row_per_host_and_model(cli, dask):
    result = cli(
        SAMPLES / "plan.toml", "-c", 40, "--workers", "cnn:2", "--cluster", dask.address
    ).passed()
    report = result.report
    jsonschema.validate(report, json.loads((ROOT / "docs/report.schema.json").read_text()))
    assert [(m["host"], m["checked"]) for m in report["models"]] == [
        (h, 40) for h in "abc" for _ in range(5)
    ]
    assert len({m["samples"]["sha256"] for m in report["models"]}) == 5
    assert {m["samples"]["references"] for m in report["models"]} == {1}
    assert [m["histogram"]["count"] for m in report["combined"]] == [120] * 5
    assert "share one machine" in result.out
    assert not list(dask.folder.rglob("*.onnx"))


@pytest.mark.parametrize("seed", seeds(1, first=301))
def test_features_in_combination(cli, dask, library, seed):
    check(cli, library, seed, "--cluster", dask.address)


def test_hosts_run_the_same_episodes(cli, dask, tmp_path):
    models = [
        SAMPLES / "decoder",
        stream(tmp_path / "s.onnx"),
        encoder_decoder(tmp_path / "e", False),
    ]
    flags = ["--new-tokens", 5, "--steps", "s:7", "-c", 90, "--no-audit", "--intra-threads", 1]
    rows = cli(*models, *flags, "--cluster", dask.address).passed().report["models"]
    assert len({row["session"]["baseline_sha256"] for row in rows}) == 3
    assert [row["info"]["wiring"]["steps"] for row in rows] == [5, 7, 6] * 3
    assert all(row["distinct_inputs"] > row["samples"]["distinct"] for row in rows)
    assert len(rows[0]["generation"]["text"].split()) == 5


def test_a_host_that_differs_from_the_majority_is_named(cli, dask, fault):
    run = [*fault("host", size=1), "-c", 20, "--cluster", dask.address]
    finding = cli(*run).failed("mismatch", "host")
    assert (finding["host"], "output 'y' at [0, 0]" in finding["message"]) == ("c", True)
    many = ["--atol", 1e-5, "--samples", 40]
    assert all(m["distinct_inputs"] > 40 for m in cli(*run, *many).passed().report["models"])
    cli(*fault("host", size=22), *run[3:], *many).failed("mismatch", "host")
    cli(*fault("host", size=22), *run[3:], "--atol", 10).not_judged("accept zeros")


def test_bundles_come_back_and_replay(cli, dask, fault):
    model, *library = fault("low", at=60)
    load = ["--isolate", "--rate", 2000, "--reload-every", 90, "--atol", 1e-3]
    result = cli(model, *library, "-c", 80, *load, "--cluster", dask.address)
    found = [f for f in result.failing if f["kind"] == "mismatch"]
    assert sorted(f["host"] for f in found) == ["a", "b", "c"]
    cli("replay", result.folder / found[0]["failure"]["bundle"], *library).failed("mismatch")


def test_what_a_host_cannot_run_is_an_error(cli, dask, tmp_path):
    cli(doubler(tmp_path), "--provider", "cuda", "--cluster", dask.address).refused("host ", "cuda")
    flags = ["--runtime", "/no/such/env", "--cluster", dask.address]
    cli(doubler(tmp_path), *flags).refused("host ", "no Python there")


def test_a_signal_stops_every_host(cli, dask, tmp_path):
    process = cli.start(
        doubler(tmp_path), "-d", "forever", "--rate", 50, "-p", 0, "--cluster", dask.address
    )
    wait_until_measuring(process)
    process.send_signal(signal.SIGINT)
    cli.finish(process).passed()
    assert dask.engines() == []


def test_hosts_stop_when_the_controller_dies(cli, dask, tmp_path):
    process = cli.start(doubler(tmp_path), "-d", "forever", "--rate", 50, "--cluster", dask.address)
    wait_until_measuring(process)
    assert len(dask.engines()) == 3
    process.kill()
    wait_for(lambda: not dask.engines())


def test_a_killed_worker_fails_the_run_and_the_rest_carry_on(cli, dask, fault, tmp_path):
    process = cli.start(doubler(tmp_path), "-c", 300, "--rate", 50, "--cluster", dask.address)
    wait_until_measuring(process)
    dask.processes.pop("b").kill()
    result = cli.finish(process)
    assert result.failed("crash")["host"] == "b"
    a, b, c = result.report["models"]
    assert (a["inferences"], c["inferences"], b["state"]) == (300, 300, "lost")
    assert 0 < b["inferences"] < 300
    # The two that are left disagree, and neither is a majority.
    finding = cli(*fault("host"), "-c", 5, "--cluster", dask.address).failed("mismatch")
    assert (finding["host"], "no majority" in finding["message"]) == (None, True)


def test_no_scheduler_no_workers_and_another_version_are_quick_errors(cli, tmp_path):
    model = doubler(tmp_path)
    cli(model, "--cluster", f"tcp://127.0.0.1:{free_port()}").refused("cannot reach")
    with Dask(tmp_path) as cluster:
        cli(model, "--cluster", cluster.address).refused("no workers")
        cluster.add_workers("a")
        with Client(cluster.address) as client:
            client.run(exec, "import stress; stress.__version__ = '0.0.1'")
        cli(model, "--cluster", cluster.address).refused("version mismatch", "0.0.1")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_tls_cluster_takes_only_a_client_with_a_certificate(cli, tmp_path):
    key, cert = str(tmp_path / "key.pem"), str(tmp_path / "cert.pem")
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run(
        ["openssl", *request, "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    tls = ["--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]
    with Dask(tmp_path, "tls", tls) as cluster:
        cluster.add_workers(
            "a", Security(True, tls_ca_file=cert, tls_client_cert=cert, tls_client_key=key)
        )
        cli(doubler(tmp_path), "-c", 5, "--cluster", cluster.address, *tls).passed()
        cli(doubler(tmp_path), "-c", 5, "--cluster", cluster.address).refused("--tls")
