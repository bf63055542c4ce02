"""Reading models, and writing files so that a failure leaves nothing behind."""

from convpack._files.places import atomic, check_target, scratch
from convpack._files.read import external_files, from_path_or_bytes, from_proto, load
from convpack._files.save import data_file, needs_external_data, weight_bytes, write

__all__ = [
    "atomic",
    "check_target",
    "data_file",
    "external_files",
    "from_path_or_bytes",
    "from_proto",
    "load",
    "needs_external_data",
    "scratch",
    "weight_bytes",
    "write",
]
