"""The script that starts an engine, in any Python: start.py MODULE IMPORT_PATH...

It imports `stress` by its place, since the packages beside it belong to another environment.
"""

import gc
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from os.path import dirname

sys.path[:] = [*sys.argv[2:], *(path for path in sys.path if path != dirname(__file__))]
sys.modules.pop("google", None)  # an old protobuf claims this namespace as Python starts
spec = PathFinder.find_spec("stress", [dirname(dirname(dirname(__file__)))])
assert spec and spec.loader
sys.modules["stress"] = module_from_spec(spec)
spec.loader.exec_module(sys.modules["stress"])
gc.disable()  # modules stay for good, and collections would walk them again and again
module = import_module(sys.argv[1])
gc.freeze()
gc.enable()
module.main()
