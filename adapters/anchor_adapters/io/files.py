"""Reading files from any fsspec location, and writing them so that a failure loses nothing."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import fsspec

from anchor_adapters.errors import AnchorHooksError, brief

PathLike = str | os.PathLike[str]
MAX_FILE_BYTES = 2**31


@dataclass(frozen=True)
class Location:
    """A file or folder, here or behind an fsspec URL."""

    fs: fsspec.AbstractFileSystem
    path: str

    @staticmethod
    def of(source: PathLike) -> Location:
        """The location of a path or a URL."""
        if not isinstance(source, str | os.PathLike) or not os.fspath(source).strip() or "\0" in os.fspath(source):
            raise AnchorHooksError(f"Expected a path or a URL, not {brief(source)}.")
        if "://" not in str(source):
            return Location(fsspec.filesystem("file"), Path(os.path.expanduser(source)).absolute().as_posix())
        try:
            return Location(*fsspec.url_to_fs(source))
        except (ValueError, ImportError, OSError) as error:
            raise AnchorHooksError(f"Can't open {source}: {error}") from error

    def __truediv__(self, name: str) -> Location:
        return Location(self.fs, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def is_local(self) -> bool:
        """Whether it is on this machine."""
        return "file" in self.fs.protocol

    def is_folder(self) -> bool:
        """Whether it is a folder."""
        try:
            return self.kind() == "directory"
        except FileNotFoundError, NotADirectoryError:
            return False

    def kind(self) -> str:
        """Whether it is a "file" or a "directory". Unlike fsspec's `isdir`, this hides no failure to find out."""
        return str(self.fs.info(self.path)["type"])

    def files(self, depth: int) -> list[Location]:
        """The files up to `depth` levels below it, in order."""
        return [Location(self.fs, path) for path in sorted(self.fs.find(self.path, maxdepth=depth))]

    @contextmanager
    def on_disk(self, limit: int = MAX_FILE_BYTES) -> Iterator[Path]:
        """The file as a local path, fetched for a while if it is elsewhere. One over `limit` bytes is refused."""
        if self.kind() != "file":
            raise AnchorHooksError("it is not a file. Check the path.")
        if (size := self.fs.size(self.path)) > limit:
            raise AnchorHooksError(f"it holds {size:,} bytes, and the limit is {limit:,}.")
        if self.is_local:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory() as folder:
            self.fs.get_file(self.path, copy := f"{folder}/file")
            yield Path(copy)

    def read(self, limit: int = MAX_FILE_BYTES) -> bytes:
        """The file's bytes. One over `limit` bytes is refused."""
        with self.on_disk(limit) as path:
            return path.read_bytes()


@contextmanager
def reading(location: object) -> Iterator[None]:
    """Turn whatever a malformed file provokes into one error that names the file."""
    is_remote = isinstance(location, Location) and not location.is_local
    try:
        yield
    except FileNotFoundError as error:
        # A hub answers so for what is private, too.
        mend = "Check the address, and that you are logged in." if is_remote else "Check the path."
        raise AnchorHooksError(f"Can't load {location}: there is no such file or folder. {mend}") from error
    except (AnchorHooksError, OSError) as error:
        raise AnchorHooksError(f"Can't load {location}: {error}") from error
    except json.JSONDecodeError as error:
        raise AnchorHooksError(f"Can't load {location}: it is not valid JSON ({error}).") from error
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise AnchorHooksError(
            f"Can't load {location}: it is malformed ({type(error).__name__}: {str(error)[:200]}). Get a fresh copy."
        ) from error
    except Exception as error:
        if not is_remote:
            raise
        # Each filesystem's client has errors of its own.
        raise AnchorHooksError(f"Can't reach {location}: {type(error).__name__}: {error}") from error


def local_path(path: PathLike) -> Path:
    """A place to write to, as an absolute path. A URL is refused."""
    if "://" in str(path):
        raise AnchorHooksError(f"Can't write to {path}: give a local path, and upload the result afterwards.")
    return Path(Location.of(path).path).resolve()


def check_writable(folder: PathLike) -> None:
    """Refuse a folder that can't be written, before the work that is to go in it."""
    path = local_path(folder)
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise AnchorHooksError(f"Can't write to {path}: {nearest} is not a folder that you can write in.")


def staging_path(target: Path) -> Path:
    """A fresh hidden name beside `target`, from where a rename is atomic."""
    return target.with_name(f".{secrets.token_hex(8)}.tmp")


def write_atomically(contents: dict[Path, bytes]) -> None:
    """Write every file beside its target first, so a full disk or a kill leaves the earlier files whole."""
    staged = {path: staging_path(path) for path in contents}
    try:
        for path, data in contents.items():
            if path.is_dir():
                raise IsADirectoryError("it is a folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            with staged[path].open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary in staged.items():
            temporary.replace(path)
    except OSError as error:
        raise AnchorHooksError(f"Can't write {path}: {error.strerror or error}.") from error
    finally:
        for temporary in filter(os.path.exists, staged.values()):
            temporary.unlink()
