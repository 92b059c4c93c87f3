"""HTTP clients: OpenAI's SDK, and plain ones for what an SDK would never send."""

import http.client
import json
import socket

import openai
from client import PATIENCE_S


def sdk_for(server, key: str = "unused", **options) -> openai.OpenAI:
    direct = openai.DefaultHttpxClient(trust_env=False, **options)
    url = f"{server.http}/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)


def send(server, method: str, path: str, body=None, headers=None):
    """Returns the status and the parsed reply. A dict is sent as JSON."""
    connection = http.client.HTTPConnection(server.http.split("//")[1], timeout=PATIENCE_S)
    try:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def post(server, path: str, **body) -> dict:
    status, reply = send(server, "POST", path, body)
    assert status == 200, reply
    return reply


def connect(server) -> socket.socket:
    host, port = server.http.split("//")[1].rsplit(":", 1)
    return socket.create_connection((host, int(port)), PATIENCE_S)


def completion_bytes(path: str = "/v1/completions", **body) -> bytes:
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


def read_response(connection: socket.socket) -> http.client.HTTPResponse:
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response
