"""Reach a Dask scheduler, and find hosts that can run a plan."""

import asyncio
import logging
import warnings
from typing import Any, NamedTuple

from stress.cluster.host import Identity, identify
from stress.schema.errors import InputError, missing_package
from stress.schema.plan import Plan

CONNECT_S = 4
ANSWER_S = 20
MAX_ROWS = 5000  # hosts times models


class Host(NamedTuple):
    address: str
    identity: Identity


class Cluster(NamedTuple):
    client: Any
    hosts: list[Host]

    def call(
        self, function: Any, *args: object, on: list[Host], timeout_s: float
    ) -> dict[str, Any]:
        """Run a function outside Dask's task graph, so that it cannot move to another worker."""
        addresses = [host.address for host in on]
        answers = self.client.sync(
            self.client.run,
            function,
            *args,
            workers=addresses,
            on_error="return",
            callback_timeout=timeout_s,
        )
        return dict(answers)


def connect(
    plan: Plan, address: str, ca_file: str | None, cert: str | None, key: str | None
) -> Cluster:
    if plan.save_samples:
        raise InputError("--save-samples records one machine. Run it without --cluster.")
    try:
        import distributed
    except ImportError:
        raise missing_package("--cluster", "distributed") from None
    # What goes wrong is reported as a message or a finding, and must not tear the dashboard.
    logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
    logging.getLogger("tornado").setLevel(logging.CRITICAL + 1)
    warnings.filterwarnings("ignore", module="distributed")
    given = {"tls_ca_file": ca_file, "tls_client_cert": cert, "tls_client_key": key}
    dask: Any = distributed
    try:
        # Whatever is not given comes from Dask's own configuration.
        files = {name: path for name, path in given.items() if path}
        security = dask.Security(require_encryption=True if files else None, **files)
        # A Client that fails to start leaves a thread behind, and hangs when it is collected.
        asyncio.run(knock(dask, address, security))
        client = dask.Client(address, timeout=CONNECT_S, security=security, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{address}: cannot reach a Dask scheduler ({error.__cause__ or error}). Check the "
            "address and, for tls://, the --tls options."
        ) from None
    try:
        return Cluster(client, find_hosts(plan, client, address))
    except BaseException:
        client.close()
        raise


async def knock(dask: Any, address: str, security: Any) -> None:
    link = await dask.comm.connect(address, CONNECT_S, **security.get_connection_args("client"))
    await link.close()


def find_hosts(plan: Plan, client: Any, address: str) -> list[Host]:
    try:
        answers = client.sync(client.run, identify, on_error="return", callback_timeout=ANSWER_S)
    except asyncio.TimeoutError:
        raise InputError(f"{address}: a worker does not answer. Restart or remove it.") from None
    if not answers:
        raise InputError(
            f"{address}: it has no workers. Start `dask worker {address}` on each host."
        )
    ours = identify(None).versions
    for worker, answer in answers.items():
        if not isinstance(answer, Identity):
            raise InputError(
                f"worker {worker} cannot run modelstress ({answer}). Install it there."
            )
        for package, version in ours.items():
            if answer.versions.get(package) != version:
                raise InputError(
                    f"version mismatch: worker {answer.name} has {package} "
                    f"{answer.versions.get(package)}, and this machine {version}. "
                    "Install the same one on both."
                )
    if len(answers) * len(plan.models) > MAX_ROWS:
        raise InputError(f"over the limit of {MAX_ROWS} hosts times models. Split the run.")
    return sorted((Host(*pair) for pair in answers.items()), key=lambda host: host.identity.name)
