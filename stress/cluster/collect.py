"""Bring a finished host's files into the run folder, and compare hosts' baselines by them."""

import zipfile
from io import BytesIO
from pathlib import Path, PurePosixPath

import msgspec
from msgspec.structs import replace

from stress.schema.facts import is_rounding_of_a_build
from stress.schema.plan import Plan, safe_file_name
from stress.schema.report import Bundle, ModelReport, Report
from stress.storage.baselines import saved_differences, unproven_outputs
from stress.storage.bundles import write_bundle
from stress.storage.folder import RunFolder

HOSTS_WITH_BUNDLES = 32


class Collector:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self.plan, self.folder = plan, folder
        self.models = {model.name: model for model in plan.models}
        self.with_bundles = 0
        self.baselines: dict[tuple[str, str], Path] = {}  # one copy for each model and digest
        self.final = False
        self.unsettled: set[str] = set()  # models whose hosts could not be compared
        self.unproven: set[str] = set()  # those that agree only by a tolerance that accepts zeros

    def collect(
        self, host: str, report: Report, archive: bytes, described: tuple[ModelReport, ...]
    ) -> Report:
        """Returns the report with its bundles' new places."""
        with zipfile.ZipFile(BytesIO(archive)) as files:
            contents = {PurePosixPath(name).parts: files.read(name) for name in files.namelist()}
        if log := contents.get(("runtime.log",)):
            for line in log.decode(errors="replace").splitlines():
                self.folder.log(f"{host}: {line}")
        for wanted, model in zip(self.plan.models, report.models, strict=True):
            if (
                model.session
                and (key := (model.name, model.session.baseline_sha256)) not in self.baselines
            ):
                target = f"baselines/{safe_file_name(f'{model.name}@{host}')}"
                self.baselines[key] = self.folder.path / target
                for parts, content in contents.items():
                    if parts[:2] == ("baselines", wanted.folder_name):
                        self.folder.write(f"{target}/{safe_file_name(parts[-1])}", content)
        failures = {parts: content for parts, content in contents.items() if parts[0] == "failures"}
        self.with_bundles += bool(failures)
        keep = self.with_bundles <= HOSTS_WITH_BUNDLES

        def moved(bundle: str | None) -> str | None:
            name = f"{safe_file_name(host)}-{safe_file_name(PurePosixPath(bundle or '').name, 128)}"
            return f"failures/{name}" if bundle and keep else None

        for parts, content in failures.items() if keep else ():
            target = str(moved(parts[1]))
            if parts[-1] == "failure.json":
                self.write_bundle(msgspec.json.decode(content, type=Bundle), target, described)
            else:
                self.folder.write("/".join([target, *map(safe_file_name, parts[2:])]), content)
        findings = tuple(
            replace(f, failure=replace(f.failure, bundle=moved(f.failure.bundle)))
            if f.failure
            else f
            for f in report.findings
        )
        return replace(report, findings=findings)

    def write_bundle(self, bundle: Bundle, target: str, described: tuple[ModelReport, ...]) -> None:
        """The host's own copies of the files are gone, so the bundle must name ours."""
        infos = {model.name: model.info for model in described}
        failure = replace(bundle.failure, bundle=target)
        write_bundle(self.folder, replace(bundle, plan=self.plan, failure=failure), infos)

    def disagreement(self, one: ModelReport, other: ModelReport) -> str | None:
        assert one.session and other.session and one.samples
        digests = one.session.baseline_sha256, other.session.baseline_sha256
        model = self.models[one.name]
        tolerance, may_differ = model.run_tolerance, model.run_tolerance or model.on_device
        if digests[0] == digests[1] or (may_differ and not self.final):
            return None
        folders = [self.baselines.get((one.name, digest)) for digest in digests]
        found = None
        if folders[0] and folders[1]:
            saved = folders[0], folders[1], one.samples.count, tolerance
            found = saved_differences(*saved)
            if found == [] and unproven_outputs(*saved):
                self.unproven.add(one.name)
        if found and not (model.on_device and is_rounding_of_a_build(found)):
            return f"output {found[0].output!r} {found[0].summary}"
        if found is not None and may_differ:
            return None
        if may_differ:
            self.unsettled.add(one.name)
            return None
        return f"its digest is {digests[1][:8]}, not {digests[0][:8]}"
