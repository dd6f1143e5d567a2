# Databricks notebook source
# MAGIC %md
# MAGIC # EfficientNet on ImageNet
# MAGIC
# MAGIC Trains from scratch with the settings of Tan and Le (2019), which takes days on GPUs.
# MAGIC **Data** holds the usual TFRecords, `train-*` and `validation-*`. The recipes are
# MAGIC `conf/imagenet_efficientnet_b0.yaml` and `_b4.yaml`.

# COMMAND ----------

# MAGIC %pip install --quiet ..

# COMMAND ----------

dbutils.library.restartPython()

# COMMAND ----------

import os
import shlex

import dbx_lib

dbutils.widgets.text("data", "/Volumes/main/default/dbx_lib/imagenet", "Data")
dbutils.widgets.text("folder", "/Volumes/main/default/dbx_lib/efficientnet", "Folder")
dbutils.widgets.dropdown("variant", "b0", ["b0", "b4"], "Variant")
dbutils.widgets.text("minutes", "60", "Pause after so many minutes")
dbutils.widgets.text("workers", "8", "Workers: one for each GPU")
dbutils.widgets.text("overrides", "", "Changes, such as epochs=3 seed=1")

get = dbutils.widgets.get
workers = int(get("workers"))
overrides = shlex.split(get("overrides"))

# COMMAND ----------

# MAGIC %md
# MAGIC The batch of 2,048 is over all workers. If a worker's share does not fit its GPU, add
# MAGIC `accumulation_steps=auto` to **Changes**: each step keeps its examples and its rate.
# MAGIC
# MAGIC The cell pauses with a checkpoint when its time is up, and goes on when it is run again.

# COMMAND ----------

os.environ["IMAGENET"] = get("data")
dbx_lib.train(
    f"recipe:imagenet_efficientnet_{get('variant')}",
    f"{get('folder')}/{get('variant')}",
    workers=workers,
    overrides=overrides,
    max_minutes=float(get("minutes")),
    max_restarts=3,
)
