"""Small scenarios whose figures can be worked out by hand, and ways to run them."""

import json
from pathlib import Path

from seawall.cli.bench import bench

# One slot and a second for each answer: of ten calls with 4.5 s, four can be answered.
CROWD = """
duration = 10
[providers.primary]
slots = 1
round_trip = 0
first_token = 1
per_output_token = 0
[[loads]]
burst = 10
deadline = 4.5
"""

# Every call is answered in a second, by 100 tokens for 1,000 or 3,000.
CALM = """
duration = 10
[providers.primary]
round_trip = 0
first_token = 1
per_output_token = 0
output_tokens = 100
[[loads]]
name = "chat"
burst = 4
prompt_tokens = 1000
tenant = "acme"
[[loads]]
burst = 2
prompt_tokens = 3000
request_class = "background"
tenant = "bolt"
"""

# The first task ends at 5 s. The second has one answer before the outage, and loses its next turn.
# Of the 14,336 tokens in the four prompts, the first task's later turns repeat 3,072 and 4,096.
TASKS = """
duration = 20
[providers.primary]
like = "openai"
round_trip = 0
first_token = 1
per_output_token = 0
phases = [{ start = 10, set = { fail_share = 1, fail_status = 400 } }]
[[loads]]
name = "early"
burst = 1
turns = 3
prompt_tokens = 3072
turn_tokens = 1024
[[loads]]
burst = 1
start = 8.5
turns = 3
prompt_tokens = 2048
"""

PRICED = '[endpoints.main]\nbase_url = "http://a.invalid"\nprice = { input = 2, output = 10 }\n'


def write(name, text):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def run(capsys, scenario, **options):
    """The exit status, and what was printed."""
    try:
        bench(str(write("day.toml", scenario)), **options)
    except SystemExit as exit:
        return exit.code, capsys.readouterr()
    return 0, capsys.readouterr()


def figures(capsys, scenario, **options):
    return json.loads(run(capsys, scenario, json=True, **options)[1].out)
