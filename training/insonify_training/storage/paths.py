"""Paths in the local file system or an S3-compatible object store, with atomic writes."""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self
from urllib.parse import quote, unquote, urlsplit

from insonify_sims.problem import InputError, require

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_REGION", "AWS_EC2_METADATA_DISABLED")
CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
IDENTITY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE")
"""A process in which any of these is set has its own credentials."""


@dataclass(frozen=True)
class Location(ABC):
    """The path of a file or a directory."""

    address: str
    """An absolute path or a normalized s3:// URI."""

    @staticmethod
    def parse(source: str | Path | Location) -> Location:
        """Return the location of a path, a file:// URI or an s3:// URI."""
        if isinstance(source, Location):
            return source
        # Path("s3://bucket") drops one of the slashes.
        address = re.sub("^s3:/+", "s3://", str(source), flags=re.IGNORECASE)
        if not re.match(r"\w+://", address):
            return LocalPath(str(Path(address).expanduser().absolute()))
        uri = urlsplit(address)
        if uri.scheme == "file" and not uri.netloc:
            return LocalPath(unquote(uri.path))
        require(
            uri.scheme == "s3",
            f"Storage must be a path or an s3:// URI, got a {uri.scheme}:// URI.",
        )
        require(
            not re.match("s3://[^/]*(:.*)?@", address),
            "A key in the URI would end up in logs: set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY instead.",
        )
        require(
            uri.netloc and ":" not in uri.netloc,
            f"{address} must start with a bucket's name; set the server in AWS_ENDPOINT_URL.",
        )
        path = quote(re.sub("/+", "/", unquote(uri.path)).rstrip("/"))
        return ObjectPath(uri._replace(path=path).geturl())

    def __str__(self) -> str:
        return self.address

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @property
    @abstractmethod
    def name(self) -> str:
        """The last component of the path."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def list_names(self) -> list[str]:
        """Return the names of this directory's entries, or [] if it does not exist."""

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def write(self, data: bytes | memoryview) -> None:
        """Replace this file atomically, and create its parent directories if needed."""

    @abstractmethod
    def move(self, target: Self) -> None:
        """Rename this file to `target`, replacing any file there."""

    @abstractmethod
    def remove(self) -> None:
        """Remove this file, if it exists."""

    @abstractmethod
    def remove_directory(self) -> None:
        """Remove this directory recursively, if it exists."""

    def remove_if_empty(self) -> None:  # noqa: B027
        """Remove this directory if it is empty. In an object store this does nothing."""

    def write_json(self, record: dict[str, Any]) -> None:
        self.write(json.dumps(record, indent=2).encode() + b"\n")


class LocalPath(Location):
    """A path in the local file system."""

    def __truediv__(self, name: str) -> Self:
        return type(self)(str(Path(self.address, name)))

    @property
    def name(self) -> str:
        return Path(self.address).name

    def exists(self) -> bool:
        return Path(self.address).exists()

    def list_names(self) -> list[str]:
        try:
            return os.listdir(self.address)  # noqa: PTH208
        except FileNotFoundError:
            return []

    def read(self) -> bytes:
        return Path(self.address).read_bytes()

    def write(self, data: bytes | memoryview) -> None:
        Path(self.address).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(self.address), lambda file: file.write(data))

    def move(self, target: Self) -> None:
        Path(self.address).replace(target.address)

    def remove(self) -> None:
        Path(self.address).unlink(missing_ok=True)

    def remove_directory(self) -> None:
        shutil.rmtree(self.address, ignore_errors=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            Path(self.address).rmdir()


class ObjectPath(Location):
    """A path in an S3-compatible object store."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Credentials reach workers in the pickle, because Ray logs environment variables.
        return _restore_object_path, (
            self.address,
            _get_environment_values(ENDPOINT_VARIABLES),
            _get_environment_values(CREDENTIAL_VARIABLES),
        )

    def __truediv__(self, name: str) -> Self:
        uri = urlsplit(self.address)
        return type(self)(uri._replace(path=f"{uri.path}/{quote(name)}").geturl())

    @property
    def name(self) -> str:
        return self._key.rpartition("/")[2]

    def exists(self) -> bool:
        from pyarrow.fs import FileType

        with self._open_filesystem() as filesystem:
            return filesystem.get_file_info(self._key).type != FileType.NotFound

    def list_names(self) -> list[str]:
        from pyarrow.fs import FileSelector

        with self._open_filesystem() as filesystem:
            entries = filesystem.get_file_info(FileSelector(self._key, allow_not_found=True))
        return [entry.base_name for entry in entries]

    def read(self) -> bytes:
        with self._open_filesystem() as filesystem, filesystem.open_input_file(self._key) as file:
            return file.read()

    def write(self, data: bytes | memoryview) -> None:
        with (
            self._open_filesystem() as filesystem,
            filesystem.open_output_stream(self._key, compression=None) as file,
        ):
            file.write(data)

    def move(self, target: Self) -> None:
        with self._open_filesystem() as filesystem:
            filesystem.move(self._key, target._key)

    def remove(self) -> None:
        with suppress(FileNotFoundError), self._open_filesystem() as filesystem:
            filesystem.delete_file(self._key)

    def remove_directory(self) -> None:
        with suppress(FileNotFoundError), self._open_filesystem() as filesystem:
            filesystem.delete_dir(self._key)

    @property
    def _key(self) -> str:
        """The path as Arrow expects it: "bucket/key"."""
        uri = urlsplit(self.address)
        return uri.netloc + unquote(uri.path)

    @contextmanager
    def _open_filesystem(self) -> Iterator[FileSystem]:
        """Yield the bucket's file system, and shorten the errors that the block raises."""
        uri = urlsplit(self.address)
        try:
            yield _connect_to_bucket(uri.netloc, uri.query)
        except FileNotFoundError:
            raise
        except OSError as error:
            reason = str(error).rpartition("AWS Error ")[2].partition("\n")[0]
            raise OSError(
                f"Cannot use {self} ({reason}): check the bucket, AWS_ENDPOINT_URL and the keys."
            ) from error


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Call `write` on a temporary file, sync it to disk, and rename it to `path`."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("w+b") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException as error:
        temporary_path.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.errno:
            # The message should name the file that the user asked for.
            error.filename = str(path)
            error.filename2 = None
        raise


def _get_environment_values(names: tuple[str, ...]) -> dict[str, str]:
    """Return those of the environment variables `names` that are set and not empty."""
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def _restore_object_path(
    address: str, endpoint: dict[str, str], credentials: dict[str, str]
) -> ObjectPath:
    """Unpickle an `ObjectPath`. This process's own endpoint and credentials take precedence."""
    os.environ.update(endpoint | _get_environment_values(ENDPOINT_VARIABLES))
    has_credentials = (
        _get_environment_values(IDENTITY_VARIABLES) or (Path.home() / ".aws/credentials").exists()
    )
    if not has_credentials:
        os.environ.update(credentials)
    return ObjectPath(address)


@cache
def _connect_to_bucket(bucket: str, query: str) -> FileSystem:
    # By default, the AWS SDK queries a cloud metadata address for a region and credentials.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    from pyarrow.fs import FileSystem

    # A delayed open writes a small object with one request instead of three.
    uri = f"s3://{bucket}?allow_delayed_open=true&{query}".rstrip("&")
    try:
        filesystem, _ = FileSystem.from_uri(uri)
    except ValueError as error:
        raise InputError(f"s3://{bucket}?{query} is not a valid URI: {error}.") from error
    return filesystem
