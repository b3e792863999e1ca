"""Each piece of state has one writer: a field is assigned only in the file that defines it."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "proxy"
PACKAGES = ("worker", "control", "link", "policy", "runtime")
# Objects that are no state of Lifeline's.
EDITED_IN_PASSING = {"event", "delta", "usage"}  # One event of a stream, on its way through a leg.
OF_LIBRARIES = {"head", "library_log", "self._client", "fresh"}


def writes_to_others_fields(text):
    """By name, since types are not known here. So it misses a field whose name the file also defines."""
    nodes = list(ast.walk(ast.parse(text)))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    own = {node.attr for node in stores if ast.unparse(node.value) == "self"}
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            own |= {ast.unparse(line.target) for line in node.body if isinstance(line, ast.AnnAssign)}
    exempt = EDITED_IN_PASSING | OF_LIBRARIES
    return [
        ast.unparse(each) for each in stores if each.attr not in own and ast.unparse(each.value) not in exempt
    ]


def test_the_check_finds_such_a_write():
    text = "class A:\n  x: int\n  def f(self, a, b):\n    self.y = a.x = a.y = 1\n    b.z += 1"
    assert writes_to_others_fields(text) == ["b.z"]


@pytest.mark.parametrize("package", PACKAGES)
def test_no_file_assigns_a_field_of_another(package):
    paths = sorted((SOURCE / package).rglob("*.py"))
    found = {str(path.relative_to(SOURCE)): writes_to_others_fields(path.read_text()) for path in paths}
    assert found
    assert {path: writes for path, writes in found.items() if writes} == {}
