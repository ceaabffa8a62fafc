"""What each release wrote opens, whole. `stored/make.py` adds a release."""

import json

import modelstress
import msgspec
import pytest
from conftest import ROOT, needs_runtime

from stress import __version__
from stress.report.files import EXPORTERS
from stress.schema.report import Bundle, Report
from stress.storage.baselines import saved_differences
from stress.storage.formats import read_stored

STORED = ROOT / "tests/stored"
each_release = pytest.mark.parametrize(
    "release", sorted(STORED.glob("*.*.*")), ids=lambda path: path.name
)


def holds_all_of(opened, stored):
    if isinstance(stored, dict):
        return all(key in opened and holds_all_of(opened[key], stored[key]) for key in stored)
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds_all_of, opened, stored))
    return opened == stored


def test_this_release_is_among_them():
    assert (STORED / __version__).is_dir()


@each_release
def test_no_value_of_a_report_or_a_bundle_is_lost(release):
    for name, kind in (("report.json", Report), ("failure.json", Bundle)):
        files = list(release.rglob(name))
        assert files
        for file in files:
            opened = read_stored(file, kind)
            assert holds_all_of(
                json.loads(msgspec.json.encode(opened)), json.loads(file.read_text())
            )
            assert kind is Bundle or all(export(opened) for export in EXPORTERS.values())


@each_release
@needs_runtime(1, 18)
def test_its_runs_compare_its_bundle_replays_and_its_plan_runs(cli, release):
    assert "still there" in cli("compare", release, release, out=False).out
    cli("replay", release / "bundle").failed("reference")
    cli(release / "plan.toml", "-c", 100).passed()


@each_release
@needs_runtime(1, 18)
def test_its_recording_and_its_baselines_match_a_run_of_today(release, tmp_path):
    models = [release / "bundle/model/double.onnx", *release.glob("stream.onnx")]
    recording = {"input": release / "recording", "reference": release / "recording"}
    report = modelstress.run(*models, count=20, ref_atol=1e-5, out=tmp_path, **recording)
    assert (report.verdict, {m.samples.references for m in report.models}) == ("pass", {2})
    folders = (run / "baselines/double" for run in (release / "run", tmp_path))
    assert saved_differences(*folders, 2, None) == []


def test_a_report_from_a_newer_release_says_so(cli, tmp_path):
    (tmp_path / "new.json").write_text('{"schema": 99}')
    cli("compare", "new.json", "new.json", out=False).refused("newer release")
