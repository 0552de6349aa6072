"""Import an object from a user's `FILE.py:NAME`, and bundle its files for other processes.

    bundle = create_bundle(import_object(parse_reference("net.py:Encoder", "encoder")))
    bundle.load().call(...)  # in any process that has unpickled `bundle`

A bundle holds source files, never the objects that they build, so it is always picklable.
"""

import ast
import hashlib
import json
import linecache
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from secrets import token_hex
from types import ModuleType
from typing import Any, NamedTuple

from insonify.core.config import require_known
from insonify_sims.external_solver import get_process_temp_directory
from insonify_sims.finite_elements import start_dolfinx
from insonify_sims.problem import InputError, require, translate_user_errors

MAX_BUNDLE_BYTES = 200 * 10**6
MAX_BUNDLE_FILES = 10_000
MPI_PACKAGES = {"dolfinx", "mpi4py", "petsc4py"}
"""Importing any of these initializes MPI, which must be configured first."""


class CodeReference(NamedTuple):
    """A parsed `FILE.py:NAME`, with an absolute path."""

    path: Path
    object_name: str

    def __str__(self) -> str:
        return f"{self.path}:{self.object_name}"


@dataclass(frozen=True)
class UserObject:
    """An object that this process has imported from a user's file."""

    reference: CodeReference
    value: Any

    @cached_property
    def directory(self) -> Path:
        return self.reference.path.parent

    def call(self, /, *arguments: object, **keywords: object) -> Any:
        """Call the object in its directory. An exception becomes an InputError with its line."""
        label = f"{self.reference.object_name}()"
        with enter_script_directory(self.directory), translate_user_errors(label, InputError):
            return self.value(*arguments, **keywords)


class BundledFile(NamedTuple):
    content: bytes
    is_executable: bool


@dataclass(frozen=True)
class CodeBundle:
    """A user's file, the modules beside it that it imports, and its declared data files."""

    main_file: str
    object_name: str
    files: Mapping[str, BundledFile] = field(repr=False)
    """By path relative to the main file's directory."""
    id: str = field(default_factory=lambda: token_hex(8))
    """Identifies the bundle's copies in each process's cache."""

    @cached_property
    def digest(self) -> str:
        """A hash that ignores the main file's name, and Python's comments and formatting.

        Datasets and models store it, so its definition must not change.
        """
        file_hashes = {}
        for name, file in self.files.items():
            key = "" if name == self.main_file else name
            file_hashes[key] = hashlib.sha256(_normalize_content(name, file.content)).hexdigest()
        serialized = json.dumps([self.object_name, file_hashes], sort_keys=True)
        return hashlib.sha256(serialized.encode()).hexdigest()[:16]

    def unpack(self, directory: Path) -> None:
        for name, file in self.files.items():
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file.content)
            path.chmod(0o700 if file.is_executable else 0o600)

    def load(self) -> UserObject:
        """Return the object, importing it on this process's first call.

        Each process unpacks a private copy, so that concurrent calls cannot overwrite each other's
        files. The process that created the bundle uses the original files.
        """
        if self.id not in _objects_by_bundle:
            directory = Path(tempfile.mkdtemp(dir=get_process_temp_directory()))
            self.unpack(directory)
            reference = CodeReference(directory / self.main_file, self.object_name)
            _objects_by_bundle[self.id] = import_object(reference)
        return _objects_by_bundle[self.id]


class _Imports(NamedTuple):
    local_files: set[Path]
    top_level_names: set[str]


_objects_by_bundle: dict[str, UserObject] = {}


def is_file_reference(value: object) -> bool:
    """Whether `value` refers to a Python file, as opposed to a built-in name or an object."""
    return isinstance(value, Path) or (isinstance(value, str) and ".py" in value)


def parse_reference(reference: str | Path, parameter: str) -> CodeReference:
    """Parse `FILE.py[:NAME]`. `parameter` names the value in errors, and is the default NAME."""
    path, _, object_name = str(reference).rpartition(":")
    if not path.endswith(".py"):
        path, object_name = str(reference), parameter
    require(path.endswith(".py"), f"{parameter} must have the form FILE.py:NAME, got {reference}.")
    return CodeReference(Path(path).expanduser().absolute(), object_name)


def import_object(reference: CodeReference, suggested_types: tuple[type, ...] = ()) -> UserObject:
    """Execute the file as a new module, and return the named object.

    For an unknown name, the error suggests the file's functions and classes, and its instances of
    `suggested_types`.
    """
    path, object_name = reference
    module = _execute_file(path)
    namespace = vars(module)
    if object_name not in namespace:
        suggestions = [
            name
            for name, value in namespace.items()
            if isinstance(value, suggested_types)
            or getattr(value, "__module__", "") == module.__name__
        ]
        require_known(object_name, suggestions, f"name in {path.name}:")
    return UserObject(reference, namespace[object_name])


def create_bundle(user_object: UserObject, declared_files: Iterable[str | Path] = ()) -> CodeBundle:
    """Read the object's source files, and the declared files, directories or glob patterns."""
    main_path, object_name = user_object.reference
    paths = {main_path, *_find_imports(main_path).local_files}
    for declared_file in declared_files:
        paths |= _expand_declared_file(Path(declared_file), main_path)
    paths = {path for path in paths if "__pycache__" not in path.parts}
    total_bytes = sum(path.stat().st_size for path in paths)
    require(
        total_bytes <= MAX_BUNDLE_BYTES and len(paths) <= MAX_BUNDLE_FILES,
        f"{main_path.name} needs {len(paths):,} files of {total_bytes / 1e6:,.0f} MB, but the "
        f"limits are {MAX_BUNDLE_FILES:,} files and {MAX_BUNDLE_BYTES / 1e6:g} MB: put large files "
        "where every node can read them.",
    )
    files = {
        str(path.relative_to(main_path.parent)): BundledFile(
            path.read_bytes(), is_executable=bool(path.stat().st_mode & stat.S_IXUSR)
        )
        for path in sorted(paths)
    }
    bundle = CodeBundle(main_path.name, object_name, files)
    _objects_by_bundle[bundle.id] = user_object
    return bundle


@contextmanager
def enter_script_directory(directory: Path) -> Iterator[None]:
    """Set the working directory and `sys.path` as for a script in `directory`; write no .pyc."""
    dont_write_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(directory))
    try:
        with chdir(directory):
            yield
    finally:
        sys.dont_write_bytecode = dont_write_bytecode
        sys.path.remove(str(directory))


def _execute_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    module = ModuleType(f"_user_code_{token_hex(4)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    linecache.checkcache()
    with (
        enter_script_directory(path.parent),
        translate_user_errors(f"Loading {path.name}", InputError),
    ):
        imports = _find_imports(path)
        if imports.top_level_names & MPI_PACKAGES:
            start_dolfinx()
        _evict_modules(imports.local_files, path.parent)
        exec(compile(source, path, "exec"), vars(module))
    return module


def _evict_modules(paths: set[Path], directory: Path) -> None:
    """Remove these files' modules from `sys.modules`, as they may have changed since import."""
    top_level_names = {path.relative_to(directory).parts[0].removesuffix(".py") for path in paths}
    for module_name in list(sys.modules):
        if module_name.partition(".")[0] in top_level_names:
            del sys.modules[module_name]


def _find_imports(main_path: Path) -> _Imports:
    """Follow the file's absolute imports, transitively, through the files in its directory."""
    local_files: set[Path] = set()
    module_names: set[str] = set()
    pending = [main_path]
    while pending:
        for module_name in _parse_imported_names(pending.pop()) - module_names:
            module_names.add(module_name)
            new_files = _find_module_files(module_name, main_path.parent) - local_files
            local_files |= new_files
            pending += new_files
    return _Imports(local_files, {name.partition(".")[0] for name in module_names})


def _parse_imported_names(path: Path) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def _find_module_files(module_name: str, directory: Path) -> set[Path]:
    """Return the module's file, and every file of its package, if they are in `directory`."""
    module_path = directory / f"{module_name.replace('.', '/')}.py"
    paths = {module_path} if module_path.is_file() else set()
    package_directory = directory / module_name.partition(".")[0]
    if (package_directory / "__init__.py").exists():
        paths.update(package_directory.rglob("*.py"))
    return paths


def _expand_declared_file(declared_file: Path, main_path: Path) -> set[Path]:
    directory = main_path.parent
    pattern = declared_file
    if pattern.is_relative_to(directory):
        pattern = pattern.relative_to(directory)
    require(
        pattern.parts and not pattern.is_absolute() and ".." not in pattern.parts,
        f"{main_path.name} declares the file {declared_file}, which must be inside {directory}.",
    )
    literal_path = directory / pattern
    matches = [literal_path] if literal_path.exists() else list(directory.glob(str(pattern)))
    require(
        matches, f"{main_path.name} declares the file {declared_file}, which is not in {directory}."
    )
    return {path for match in matches for path in (match, *match.rglob("*")) if path.is_file()}


def _normalize_content(name: str, content: bytes) -> bytes:
    """Strip the comments and formatting from Python source."""
    if not name.endswith(".py"):
        return content
    try:
        return ast.unparse(ast.parse(content)).encode()
    except SyntaxError:
        # It may be a script for another program's embedded interpreter.
        return content
