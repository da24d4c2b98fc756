import graphlib
import subprocess
import sys

import grimp


def test_no_file_imports_itself_through_others():
    """Imports inside functions and for type hints count too."""
    graph = grimp.build_graph("prefect_builders", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "prefect_builders.flows.builder" in imports["prefect_builders"]  # only a type hint
    graphlib.TopologicalSorter(imports).prepare()  # its error lists the circle


def test_windows_is_told_of_wsl():
    code = "import sys; sys.platform = 'win32'; import prefect_builders"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "inside WSL" in done.stderr.splitlines()[-1]


def test_a_worker_starts_without_the_slow_libraries():
    code = (
        "import sys, prefect_builders.builders, prefect_builders.workers.__main__;"
        "print(sorted({'prefect', 'pydantic', 'pandas', 'numpy'} & sys.modules.keys()))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
