"""Building a git revision's images.

Each tree is exported to a temporary folder and built there with its own settings. The working tree, the index and the
refs are only read. A revision that has no settings yet takes the later one's, or the working tree's, and the report
says so.

Declared kernels need no settings: they are compiled as the gates compile them, with the templates that their launchers
name. The run is incomplete if a file changed that those builds do not cover. That is a file of a `framework=` kernel,
or one that is also used with no target chip, as by a `.cl` source in a project with only NVIDIA chips. With `--chip`,
the second kind is only noted.

## Keeping builds out of the working tree

A build that read the working tree, or any other `git worktree`, would give the same code for both revisions.

- A path into it in an environment variable, Python's search path or a symbolic link is redirected to the revision's
  copy, if git tracks it. That copy and its `src` come first in `PYTHONPATH`.
- A path into it in options or a dependency list is refused, if git tracks it.
- A path into it in a command, `generate`, or a file that they name is refused, unless it lies in a virtual environment
  or in another clone.

A path that a program computes, or keeps outside the repository, is not seen. So give a command a `depends` and a
control: a control is missed if the build reads its file from elsewhere.

## What is built

An image is built when its command or options differ between the trees, or when one of these files does:

- for nvcc, a file that `nvcc -M` lists;
- for the gates' compilers, a file that an `#include` could reach, or any file if a macro or an option hides headers;
- for a command with `depends`, a listed file, or one that no image lists, since it may hold flags;
- for a command without, any file.

Builds are cached under `$KERNELGATE_CACHE`, or else `~/.cache/kernelgate`, which is safe to delete. An image that
differs is built again from fresh copies of both trees, one at a time and without the cache. A function on which two
builds of one tree disagree is unstable, and fails the run. A source with an `#include MACRO` that is built for no
target chip is reported as not compared, which fails the run.
"""
