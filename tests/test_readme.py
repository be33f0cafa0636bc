import ast
import re
from pathlib import Path


def test_the_example_drops_old_results_and_computes_only_new_text(tiny_url, capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1].replace("http://127.0.0.1:8000", tiny_url), {})
    *_, before, last = map(ast.literal_eval, capsys.readouterr().out.splitlines())
    assert last["active_tokens"] < 2048 < last["history_tokens"]
    assert last["computed_tokens"] <= last["history_tokens"] - before["history_tokens"]
