"""A certificate authority of the tests' own, made with OpenSSL and Java's keytool."""

from dataclasses import dataclass
from pathlib import Path

from .process import run
from .waiting import PATIENCE

STORE_PASSWORD = "store-secret"
KEY_PASSWORD = "key-secret"
_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
_KEYTOOL = ("keytool", "-J-Xshare:auto", "-J-XX:TieredStopAtLevel=1", "-noprompt")


@dataclass(frozen=True)
class Holder:
    """A key with its certificate."""

    key: Path
    certificate: Path

    def pem(self) -> Path:
        file = self.key.with_suffix(".both.pem")
        file.write_bytes(self.key.read_bytes() + self.certificate.read_bytes())
        return file

    def pkcs12(self, password: str = STORE_PASSWORD) -> Path:
        file = self.key.with_suffix(".p12")
        parts = ("-inkey", self.key, "-in", self.certificate, "-name", "own")
        run(
            "openssl",
            "pkcs12",
            "-export",
            *parts,
            "-passout",
            f"pass:{password}",
            "-out",
            file,
        )
        return file

    def jks(self) -> Path:
        """With a key password that differs from the store's."""
        file = self.key.with_suffix(".jks")
        source = ("-srckeystore", self.pkcs12(), "-srcstorepass", STORE_PASSWORD, "-alias", "own")
        passwords = ("-deststorepass", STORE_PASSWORD, "-destkeypass", KEY_PASSWORD)
        run(
            *_KEYTOOL,
            "-importkeystore",
            *source,
            "-destkeystore",
            file,
            "-deststoretype",
            "JKS",
            *passwords,
        )
        return file


class Authority:
    def __init__(self, directory: Path, name: str = "authority") -> None:
        self._directory = directory
        self._key = directory / "authority.key"
        self.certificate = directory / "authority.pem"
        files = ("-keyout", self._key, "-out", self.certificate)
        run("openssl", "req", "-x509", *_NEW_KEY, "-subj", f"/CN={name}", *files)

    def issue(self, name: str, host: str = "IP:127.0.0.1", days: int = 2) -> Holder:
        """For the subject `CN=name,O=zurau`. With -1 days it has expired."""
        holder = Holder(self._directory / f"{name}.key", self._directory / f"{name}.pem")
        subject = ("-subj", f"/O=zurau/CN={name}", "-addext", f"subjectAltName={host}")
        request = run("openssl", "req", *_NEW_KEY, *subject, "-keyout", holder.key).stdout
        signer = ("-CA", self.certificate, "-CAkey", self._key, "-copy_extensions", "copy")
        run(
            "openssl",
            "x509",
            "-req",
            *signer,
            "-days",
            days,
            "-out",
            holder.certificate,
            stdin=request,
        )
        return holder

    def truststore(self, kind: str) -> Path:
        file = self._directory / f"trust-{kind}.jks"
        store = ("-keystore", file, "-storetype", kind, "-storepass", STORE_PASSWORD)
        run(*_KEYTOOL, "-importcert", "-file", self.certificate, *store)
        return file


class Workshop:
    """A folder in which keys and stores are made by the commands that guides give."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def __truediv__(self, name: str) -> Path:
        return self.directory / name

    def run(self, *commands: str) -> None:
        """Runs shell commands in the folder. `$P` is the password, which keytool is given."""
        keytool = f'keytool() {{ command {" ".join(_KEYTOOL)} -storepass $P "$@"; }}'
        lines = ['cd "$1"', f"P={STORE_PASSWORD}", keytool, *commands]
        run("sh", "-ec", "\n".join(lines), "sh", self.directory, timeout=PATIENCE * len(commands))

    def authority(self, name: str = "ca", options: str = "-newkey rsa:2048") -> None:
        """Makes `NAME.key` and the self-signed `NAME.crt`."""
        files = f"-keyout {name}.key -out {name}.crt"
        self.run(f"openssl req -x509 -nodes {options} -subj /CN={name} {files}")

    def issue(
        self,
        name: str,
        subject: str = "/CN=localhost",
        extensions: str = "",
        key: str = "ec -pkeyopt ec_paramgen_curve:P-256",
        by: str = "ca",
        options: str = "",
    ) -> None:
        """Makes `NAME.key`, `NAME.crt`, and `NAME.pem` with both. Extensions are separated by
        spaces; without any, OpenSSL before 3.2 makes a certificate of version 1."""
        (self / "extensions").write_text("\n".join(extensions.split()))
        options += " -extfile extensions" if extensions else ""
        self.run(
            f"openssl req -newkey {key} -nodes -subj '{subject}' -keyout {name}.key -out request",
            f"openssl x509 -req -in request -CA {by}.crt -CAkey {by}.key {options} -out {name}.crt",
            f"cat {name}.key {name}.crt > {name}.pem",
        )
