# Databricks notebook source
# MAGIC %md
# MAGIC # ResNet-50 on CIFAR-10
# MAGIC
# MAGIC Trains on CIFAR-10 (Krizhevsky, 2009) from NumPy arrays, enlarged to 224 pixels, which wants
# MAGIC GPUs. The recipe is `conf/cifar10_resnet50.yaml`. If you have the pictures as files,
# MAGIC `conf/cifar10_best_small.yaml` reaches 94% on a CPU.

# COMMAND ----------

# MAGIC %pip install --quiet ..

# COMMAND ----------

dbutils.library.restartPython()

# COMMAND ----------

import io
import os
import shlex
from pathlib import Path

import dbx_lib

dbutils.widgets.text("data", "/Volumes/main/default/dbx_lib/cifar10.npz", "Data")
dbutils.widgets.text("folder", "/Volumes/main/default/dbx_lib/cifar10_resnet50", "Folder")
dbutils.widgets.text("workers", "2", "Workers: one for each GPU")
dbutils.widgets.text("overrides", "", "Changes, such as epochs=3 seed=1")

get = dbutils.widgets.get
workers = int(get("workers"))
overrides = shlex.split(get("overrides"))

# COMMAND ----------

# MAGIC %md
# MAGIC Unless **Data** exists, Keras downloads it. A Volume cannot seek, so the file is made in
# MAGIC memory.

# COMMAND ----------

if not (data := Path(get("data"))).exists():
    import keras
    import numpy as np

    (x_train, y_train), (x_test, y_test) = keras.datasets.cifar10.load_data()
    np.savez(file := io.BytesIO(), x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    data.write_bytes(file.getvalue())
os.environ["CIFAR10_NPZ"] = str(data)

# COMMAND ----------

# MAGIC %md
# MAGIC Each worker reads only its share of the file, and enlarges a batch at a time.

# COMMAND ----------

run_dir = f"{get('folder')}/run"
dbx_lib.train("recipe:cifar10_resnet50", run_dir, workers=workers, overrides=overrides)

# COMMAND ----------

dbx_lib.evaluate(run_dir, split="test", output=f"{get('folder')}/report", workers=workers)
