"""Rewrite a kernel's PTX, so that it can run in schedules that CUDA allows and a GPU seldom takes."""
