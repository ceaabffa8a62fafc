"""Stack dumps, as Python and glibc write them into an engine's log."""

from stress.supervisor.stacks import last_words, signalled_thread, stack_of

PYTHON = """driver: resetting

Fatal Python error: Segmentation fault

Thread 0x00007f00000000aa (most recent call first):
  File "idle.py", line 1 in wait

Current thread 0x00007f00000000bb (most recent call first):
  File "caller.py", line 7 in measure
  File "worker.py", line 9 in turn
""".splitlines()
NATIVE = """Native stack of thread 0x7f00000000bb:
/usr/lib/python3.11/lib-dynload/_ctypes.cpython-311.so(+0x1)[0x7f01]
/lib/libffi.so.8(+0x2)[0x7f02]
/lib/libc.so.6(+0x3)[0x7f03]
/opt/vendor/libnpu.so(npu_submit+0x4)[0x7f04]
/site/onnxruntime_pybind11_state.so(+0x5)[0x7f05]
/usr/lib/libpython3.11.so.1.0(_PyEval+0x6)[0x7f06]
/lib/libc.so.6(clone+0x7)[0x7f07]
""".splitlines()
CRASHED = 0x7F00000000BB


def test_the_native_stack_runs_from_the_fault_down_to_the_interpreter():
    frames = ["libnpu.so(npu_submit+0x4)", "onnxruntime_pybind11_state.so(+0x5)"]
    assert stack_of(CRASHED, PYTHON + NATIVE).splitlines() == frames


def test_without_a_native_stack_the_threads_own_python_stack_stands_in():
    assert stack_of(CRASHED, PYTHON).splitlines() == [line.strip() for line in PYTHON[-2:]]
    assert stack_of(1, PYTHON) == ""


def test_either_dump_names_the_thread_and_other_lines_do_not():
    assert signalled_thread(PYTHON) == signalled_thread(NATIVE) == CRASHED
    assert signalled_thread(["driver: Current thread 0x1:", *PYTHON[:6]]) is None


def test_the_last_words_end_where_the_dump_begins():
    assert last_words(PYTHON + NATIVE) == ("driver: resetting",)
