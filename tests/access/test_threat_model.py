import re

from tests.support.needs import ROOT


def test_each_defence_links_to_a_test_that_exists():
    page = (ROOT / "docs/access/threat-model.md").read_text()
    defences = [
        row for row in page.partition("## Callers")[2].partition("## How")[0].splitlines() if ". |" in row
    ]
    assert defences
    for row in defences:
        links = re.findall(r'\]\(\.\./\.\./(\S+) "(\w+)"\)', row)
        assert links, row
        for path, name in links:
            assert f"def {name}(" in (ROOT / path).read_text(), (
                f"docs/access/threat-model.md names {name} in {path}"
            )
