"""The files that a kubelet mounts into a pod, and replaces while it runs."""

import shutil

import pytest
import trustme

from proxy.config.kubernetes import KubernetesSettings
from proxy.control.kube.api import Api, ApiError, Resource
from proxy.control.kube.credentials import Credentials
from proxy.control.kube.objects import PodList
from tests.harness.waiting import eventually


async def test_a_new_authority_and_a_new_token_are_taken_up(space, cluster, tmp_path, monkeypatch):
    await space.install()
    await eventually(lambda: space.may("gateway", "list", "pods"))
    await space.add_pod("vllm-0", "http://127.0.0.1:8000")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", cluster.url.rpartition(":")[2])
    (tmp_path / "namespace").write_text(space.name)
    (tmp_path / "token").write_text("expired")
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.crt")
    api = Api(Credentials(KubernetesSettings(), tmp_path))
    await api.open()
    try:
        shutil.copy(cluster.authority, tmp_path / "ca.crt")
        with pytest.raises(ApiError, match="TLS"):
            await api.get(Resource.PODS, PodList)
        with pytest.raises(ApiError, match="401"):
            await api.get(Resource.PODS, PodList)

        await space.kubeconfig("gateway")
        shutil.copy(tmp_path / "gateway.token", tmp_path / "token")
        assert [pod.metadata.name for pod in (await api.get(Resource.PODS, PodList)).items] == ["vllm-0"]
    finally:
        await api.close()
