"""`akv serve` itself, with the real engine."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from akv.prompt import Renderer
from tests.prompt.samples import MOVING, TOOLS, assistant, result, user
from tests.system.api.wire import MESSAGES, complete, connect, open_request, post, read_until, stream, streamed_text

COMMAND = [sys.executable, "-m", "akv", "serve"]


@pytest.fixture(scope="module")
def tiny(tiny_url):
    with connect(tiny_url) as client:
        yield client


@pytest.fixture(scope="module")
def sdk(tiny_url):
    with openai.OpenAI(
        base_url=f"{tiny_url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    ) as sdk:
        yield sdk


def test_the_published_cases_agree_cold_and_warm_on_the_native_kernels(shared, serve, smollm):
    expected = json.loads(shared("spec/expected.json").read_text())
    spell = Renderer.load(smollm).vocabulary.token_bytes

    def check(client, case, salt):
        operations = {"drop_message": case["drop_message"], "reposition": case["reposition"]}
        reply = complete(
            client,
            messages=expected["messages"],
            **operations,
            cache_salt=salt,
            max_tokens=1,
            logprobs=True,
            top_logprobs=20,
        )
        top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        wanted = dict(zip(map(spell, case["top_token_ids"]), case["top_logprobs"], strict=True))
        assert {bytes(each["bytes"]): each["logprob"] for each in top} == pytest.approx(wanted, abs=1e-3), case["name"]
        assert reply["usage"]["prompt_tokens"] == expected["prompt_tokens"]
        return reply["usage"]["prompt_tokens_details"]

    with serve(smollm, "--dtype", "float32", "--kv-cache-tokens", "8192") as (url, line), connect(url) as client:
        assert "native kernels" in line
        for case in expected["cases"]:
            cold = check(client, case, salt=case["name"])
            assert cold["cached_tokens"] + cold["repos_tokens"] == 0
            assert check(client, case, salt=case["name"])["computed_tokens"] == 1
            check(client, case, salt="beside the other cases")


def test_the_sdk_gets_the_same_reply_streamed_and_whole(sdk):
    fields = {"model": "tiny", "messages": MESSAGES, "max_tokens": 24, "seed": 5, "logprobs": True, "top_logprobs": 3}
    extra = {"ignore_eos": True, "drop_message": {"2": [1]}, "reposition": [2]}
    whole = sdk.chat.completions.create(**fields, extra_body=extra)
    chunks = list(sdk.chat.completions.create(**fields, extra_body=extra, stream=True))
    choice = whole.choices[0]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].logprobs.content[0].bytes for chunk in chunks] == [
        entry.bytes for entry in choice.logprobs.content
    ]
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}
    assert (choice.finish_reason, whole.usage.completion_tokens) == ("length", 24)
    assert chunks[-1].usage.prompt_tokens_details.active_tokens == whole.usage.prompt_tokens - 14


def test_the_sdk_runs_a_tool_loop_that_computes_only_what_is_new(sdk):
    history, before = [user("go")], 0
    settings = {"model": "tiny", "tools": TOOLS, "max_tokens": 1, "extra_body": {"cache_salt": uuid.uuid4().hex}}
    for turn in range(3):
        usage = sdk.chat.completions.create(messages=history, **settings).usage
        assert usage.prompt_tokens_details.cached_tokens == before
        before = usage.prompt_tokens
        history += [assistant(None, f'{{"path": "{turn}"}}'), result("text")]


def test_the_sdks_stream_helper_and_model_list_work(sdk, tiny_folder):
    with sdk.chat.completions.stream(model="tiny", messages=MESSAGES, max_tokens=4, temperature=0) as events:
        roles = [event.snapshot.choices[0].message.role for event in events if event.type == "chunk"]
    assert set(roles) == {"assistant"}
    (card,) = sdk.models.list()
    assert (card.root, card.max_model_len) == (str(tiny_folder.resolve()), 2048)


def test_a_seed_repeats_a_reply_whatever_runs_beside_it(tiny):
    def sample(seed):
        return streamed_text(stream(tiny, seed=seed, max_tokens=16, ignore_eos=True))

    alone = [sample(seed) for seed in (1, 2, -1)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(sample, (1, 2, -1))) == alone
    assert len(set(alone)) == 3


LONG = [user(letter * 792) for letter in "abcdef"]  # 800 tokens each, on 2,048 positions


def test_a_history_past_the_window_is_served_with_repositions(tiny):
    drops = {str(after): [after - 1] for after in range(1, 6)}
    usage = complete(tiny, messages=LONG, drop_message=drops, reposition=[1, 2, 3, 4, 5], max_tokens=1)["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["active_tokens"]) == (4811, 811)


@pytest.mark.parametrize(
    ("fields", "needed", "remedy"),
    [
        ({"messages": LONG[:3]}, 2411, "with drop_message"),
        ({"messages": LONG[:3], "drop_message": {"1": [0]}}, 2411, "add a reposition"),
        ({"messages": LONG[:2], "max_tokens": 438}, 2049, "lower max_tokens to 437"),
    ],
)
def test_overflow_is_a_400_before_any_stream_that_says_what_would_help(tiny, fields, needed, remedy):
    response = post(tiny, stream=True, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "context_length_exceeded", "messages")
    for phrase in (f"prompt is too long: {needed} tokens", "This model's maximum context length is 2048", remedy):
        assert phrase in error["message"]


def test_without_an_output_limit_the_reply_takes_the_positions_that_are_left(tiny):
    reply = complete(tiny, messages=[user("a" * 2020)], ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (2048, "length")


def test_a_small_cache_and_an_untraceable_template_refuse_only_what_they_must(serve, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "moving")
    (folder / "chat_template.jinja").write_text(MOVING)
    with serve(folder, "--kv-cache-tokens", "512") as (url, _), connect(url) as client:
        complete(client, max_tokens=1)
        assert "Cannot tell which tokens" in post(client, drop_message={"2": [1]}).json()["error"]["message"]
        assert "--kv-cache-tokens" in post(client, messages=LONG[:2], max_tokens=1).json()["error"]["message"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_prints_one_line_and_a_signal_ends_it_cleanly_in_mid_reply(tiny_folder, stop):
    command = [*COMMAND, tiny_folder.name, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tiny_folder.parent, **pipes) as process:
        try:
            url = re.fullmatch(r"Serving tiny at (http://127\.0\.0\.1:\d+)/v1 \(.+\)\n", process.stdout.readline())[1]
            with connect(url) as client, open_request(client, stream=True, ignore_eos=True) as connection:
                assert client.get("/v1/models").json()["data"][0]["root"] == str(tiny_folder.resolve())
                read_until(connection, b"data: ")
                process.send_signal(stop)
                read_until(connection, b"[DONE]")
            output, log = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, output) == (0, "")
    assert "Traceback" not in log


def test_a_taken_port_is_one_line_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        failed = subprocess.run([*COMMAND, tmp_path, "--port", port], capture_output=True, text=True)
    assert failed.returncode == 1
    assert re.fullmatch(rf"akv serve: cannot listen on 127.0.0.1:{port}: Address already in use.*\n", failed.stderr)


def test_a_folder_without_a_model_is_one_line(tmp_path):
    failed = subprocess.run([*COMMAND, tmp_path, "--port", "0"], capture_output=True, text=True)
    assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (1, "", 1)
