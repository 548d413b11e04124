"""Find the files that a result depends on, and record their hashes in the receipt. Such a file is *pinned*.

A receipt is stale once a pinned file differs in more than its line endings. It pins these:

- A kernel's sources and libraries.
- The declaring file, the project's modules that it imports, and each `conftest.py` above it with its `pytest_plugins`.
  A new `conftest.py` or `__init__.py`, or a new module that would shadow one of those, makes the receipt stale too.
- The data files that a declaration opens, or tries to open, while it is imported, and the targets of symbolic links.
- The matches of each glob pattern that it expands. For a folder that it lists, the files with the depth and the suffix
  of one in use; for `walk`, at any depth.
- What was read while the checks ran (`observed.py`), and the versions of packages (`installed.py`).
- The settings `chips`, `chip` and `unlaunched`. Only gate 5 reads them, so after a change run that gate again, and give
  `verify` both receipts.

A result that depends on something which cannot be pinned is never fresh, and `verify` says what to do about it.
pytest's settings and release are not pinned, and nor is the release of a `kg.valid`'s program.

Names are relative to pytest's root folder. `verify` looks for that from the current folder up to the top of the
repository, and says so when it is not the current one.
"""
