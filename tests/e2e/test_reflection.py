"""Stock clients that know nothing of deltad but what the server tells them."""

import json
import shutil
import subprocess

import pytest
from client import PATIENCE_S, refused
from google.protobuf import descriptor_pool, message_factory

needs_grpcurl = pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")


def grpcurl(cluster, *words, data=None) -> str:
    command = ["grpcurl", "-plaintext", *(["-d", json.dumps(data)] if data else [])]
    return subprocess.check_output([*command, cluster.grpc, *words], text=True, timeout=PATIENCE_S)


@needs_grpcurl
def test_grpcurl_lists_describes_and_generates(cluster):
    services = grpcurl(cluster, "list").split()
    assert {"deltad.v1.Inference", "grpc.health.v1.Health"} <= set(services)
    described = grpcurl(cluster, "describe")
    assert all(f"{service} is a service" in described for service in services)
    assert "optional uint32 max_tokens" in grpcurl(cluster, "describe", "deltad.v1.GenerateRequest")
    assert "SERVING" in grpcurl(cluster, "grpc.health.v1.Health/Check")
    request = {"text": "hello", "max_tokens": 3, "ignore_eos": True}
    output = grpcurl(cluster, "deltad.v1.Inference/Generate", data=request)
    assert output.count('"tokenIds"') == 3 and "FINISH_REASON_LENGTH" in output


def test_python_builds_a_client_from_v1alpha_reflection(cluster):
    module = pytest.importorskip("grpc_reflection.v1alpha.proto_reflection_descriptor_database")
    database = module.ProtoReflectionDescriptorDatabase(cluster.channel)
    pool = descriptor_pool.DescriptorPool(database)
    for service in database.get_services():
        assert pool.FindServiceByName(service).methods
    with pytest.raises(KeyError):
        pool.FindServiceByName("deltad.v1.Nothing")
    reply = message_factory.GetMessageClass(pool.FindMessageTypeByName("deltad.v1.ModelInfo"))
    stub = cluster.channel.unary_unary("/deltad.v1.Inference/GetModelInfo", None, reply.FromString)
    info = stub(b"", timeout=PATIENCE_S)
    assert (info.name, info.vocab_size, info.max_model_len) == ("test", 1024, 32768)
    assert set(info.eos_token_ids) == {769, 770} and info.supports_chat and info.fingerprint


def test_the_stock_health_client(cluster):
    stubs = pytest.importorskip("grpc_health.v1.health_pb2_grpc")
    messages = pytest.importorskip("grpc_health.v1.health_pb2")
    health = stubs.HealthStub(cluster.channel)
    for service in ("", "deltad.v1.Inference"):
        reply = health.Check(messages.HealthCheckRequest(service=service))
        assert reply.status == reply.SERVING
    with refused("NOT_FOUND", "no such service"):
        health.Check(messages.HealthCheckRequest(service="deltad.v1"))
    reply = next(health.Watch(messages.HealthCheckRequest(service="other")))
    assert reply.status == reply.SERVICE_UNKNOWN
