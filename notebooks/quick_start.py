# Databricks notebook source
# MAGIC %md
# MAGIC # Quick start
# MAGIC
# MAGIC A small PSPNet learns to segment handwritten digits. It downloads nothing, and needs no GPU.
# MAGIC Set **Folder** to a Volume that you may write to.

# COMMAND ----------

# MAGIC %pip install --quiet ..

# COMMAND ----------

dbutils.library.restartPython()

# COMMAND ----------

import shlex

import dbx_lib

dbutils.widgets.text("folder", "/Volumes/main/default/dbx_lib/quick_start", "Folder")
dbutils.widgets.text("examples", "1600", "Training pictures")
dbutils.widgets.text("workers", "1", "Workers: one for each GPU")
launchers = ["auto", "horovod-runner", "horovod-spark", "spark-barrier", "local"]
dbutils.widgets.dropdown("launcher", "auto", launchers, "Launcher")
dbutils.widgets.text("overrides", "", "Changes, such as epochs=3 seed=1")

get = dbutils.widgets.get
cluster = {"workers": int(get("workers")), "launcher": get("launcher")}
overrides = shlex.split(get("overrides"))

# COMMAND ----------

# MAGIC %md
# MAGIC An experiment says what to train, and nothing about where. `sample_data` writes the
# MAGIC pictures, and returns the keys that read them. For your own, `dbx_lib.init(folder)` writes a
# MAGIC first experiment.

# COMMAND ----------

folder = get("folder")
experiment = dbx_lib.sample_data(f"{folder}/data", examples=int(get("examples"))) | {
    "name": "dbx-lib-quick-start",
    "model": {"name": "pspnet", "backbone": "resnet18", "width": 0.125, "head_channels": 384},
    "optimizer": {"name": "adamw", "learning_rate": 0.01, "schedule": "cosine"},
    "global_batch_size": 16,
    "epochs": 6,
    "monitor": "val_miou",
}
dbx_lib.check(experiment, output=f"{folder}/check", overrides=overrides)

# COMMAND ----------

# MAGIC %md
# MAGIC Interrupt this cell and run it again, with other workers if you like: it goes on from its
# MAGIC last checkpoint, in the same MLflow run. For a changed experiment, choose a new folder.

# COMMAND ----------

result = dbx_lib.train(experiment, f"{folder}/run", overrides=overrides, **cluster)
result

# COMMAND ----------

# MAGIC %md
# MAGIC The report shows which classes are weak, and where the worst masks went wrong. Class 0 is
# MAGIC the background, and class 1 the digit 0. The notebook `wrong_labels` goes on from here: it
# MAGIC audits the labels, and compares two runs.

# COMMAND ----------

dbx_lib.evaluate(result, output=f"{folder}/report", **cluster)
