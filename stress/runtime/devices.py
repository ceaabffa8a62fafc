"""Say which device a provider runs on."""

from stress.runtime.providers import ON_CUDA, device_number, short_name
from stress.runtime.releases import listed_devices
from stress.schema.facts import Device
from stress.schema.plan import ModelPlan
from stress.system.cards import all_cards, cuda_device, driver_of

ON_THE_CPU = ("cpu", "xnnpack", "dnnl", "acl", "armnn", "azure")


def describe_device(model: ModelPlan, provider: str) -> Device | None:
    """None where it is the CPU, or the system does not say."""
    name, number = short_name(provider), device_number(model)
    kind = model.provider_options.get("device_type", "CPU") if name == "openvino" else ""
    if name in ON_THE_CPU or kind.startswith("CPU"):
        return None
    if name in ON_CUDA:
        return cuda_device(number)
    if kind or number >= len(listed := listed_devices(provider)):
        return all_cards()
    hardware = listed[number].device
    bus_id = hardware.metadata.get("pci_bus_id", "")
    ids = (
        f"{hardware.vendor} {hardware.type.name} {hardware.vendor_id:04x}:{hardware.device_id:04x}"
    )
    plug_in = listed[number].ep_metadata.get("version", "")
    versions = filter(None, (driver_of(bus_id), plug_in and f"plug-in {plug_in}"))
    return Device(hardware.metadata.get("Description", ids.strip()), " and ".join(versions), bus_id)
