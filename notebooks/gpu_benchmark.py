# Databricks notebook source
# MAGIC %md
# MAGIC # Racing Keras and PyTorch on a GPU
# MAGIC
# MAGIC This is `make benchmark-gpu`, with the runtime's own TensorFlow and PyTorch. It runs on the
# MAGIC driver, so use a single machine that has a GPU and 16 cores.
# MAGIC `benchmarks/README.md` gives the method.

# COMMAND ----------

# MAGIC %pip install --quiet ..

# COMMAND ----------

dbutils.library.restartPython()

# COMMAND ----------

import shlex
import subprocess
import sys

dbutils.widgets.text("output", "/Volumes/main/default/dbx_lib/gpu_benchmark.json", "JSON file")
dbutils.widgets.text("options", "", "Flags, such as --batch-factor 0.5")

get = dbutils.widgets.get
flags = ["--output", get("output"), *shlex.split(get("options"))]

# COMMAND ----------

# MAGIC %md
# MAGIC The races are not in the wheel, so they run from the folder above this one. A missed target
# MAGIC does not fail the cell, but a contender that cannot run does.

# COMMAND ----------

with subprocess.Popen(
    [sys.executable, "-m", "benchmarks.speed.gpu", *flags],
    cwd="..",
    stdout=subprocess.PIPE,
    stderr=subprocess.STDOUT,
    text=True,
) as races:
    for line in races.stdout:
        print(line, end="")
if races.returncode:
    raise RuntimeError("The benchmark failed. Its output above says why.")
