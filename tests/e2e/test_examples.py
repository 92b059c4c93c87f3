"""The clients in examples/ run as they are."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from client import PATIENCE_S

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def expected(cluster):
    messages = [{"role": "user", "content": "Who are you?"}]
    answer = cluster.generate(messages=messages, max_tokens=32, temperature=0)
    assert answer.text
    return answer


def output_of(*command):
    return subprocess.check_output(command, timeout=PATIENCE_S).decode()


def test_openai(cluster, expected):
    text = output_of(sys.executable, EXAMPLES / "openai_chat.py", f"{cluster.http}/v1")
    assert text == expected.text + "\n"


def test_grpcio(cluster, expected):
    text = output_of(sys.executable, EXAMPLES / "grpc_generate.py", cluster.grpc)
    assert text == expected.text + "\n"


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl(cluster, expected):
    output = output_of(EXAMPLES / "grpcurl_generate.sh", cluster.grpc)
    replies = map(json.loads, re.findall(r"^\{.*?^\}", output, re.MULTILINE | re.DOTALL))
    assert [token for reply in replies for token in reply.get("tokenIds", [])] == expected.tokens
