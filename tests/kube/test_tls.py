"""The API server's certificate is judged as kubectl judges it, on any Python."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
import trustme
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from proxy.config.kubernetes import KubernetesSettings
from proxy.control.kube.api import Api, ApiError, Resource
from proxy.control.kube.credentials import Credentials
from proxy.control.kube.objects import PodList


def without_key_identifiers(subject, key, extension):
    def named(text):
        return x509.Name.from_rfc4514_string(f"CN={text}")

    now, day = datetime.now(UTC), timedelta(days=1)
    draft = x509.CertificateBuilder(
        named("kubernetes"),
        named(subject),
        key.public_key(),
        x509.random_serial_number(),
        now - day,
        now + day,
    )
    return draft.add_extension(extension, critical=True).sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)


@pytest.fixture
def strict_python(monkeypatch):
    """The default from Python 3.13 on."""
    create = ssl.create_default_context

    def create_strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


@pytest.mark.usefixtures("strict_python")
async def test_an_old_clusters_authority_is_trusted_and_no_other(aiohttp_server, tmp_path, monkeypatch):
    key = ec.generate_private_key(ec.SECP256R1())
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (tmp_path / "server.pem").write_bytes(private + without_key_identifiers("server", key, address))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")

    async def no_pods(_request):
        return web.json_response({"metadata": {}, "items": []})

    app = web.Application()
    app.router.add_get("/api/v1/namespaces/models/pods", no_pods)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str((await aiohttp_server(app, ssl=context)).port))
    (tmp_path / "token").write_text("token")
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.crt")
    api = Api(Credentials(KubernetesSettings(namespace="models"), tmp_path))
    await api.open()
    try:
        authority = without_key_identifiers("kubernetes", key, x509.BasicConstraints(True, None))
        (tmp_path / "ca.crt").write_bytes(authority)
        with pytest.raises(ApiError, match="TLS"):
            await api.get(Resource.PODS, PodList)
        assert (await api.get(Resource.PODS, PodList)).items == ()
    finally:
        await api.close()
