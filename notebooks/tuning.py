# Databricks notebook source
# MAGIC %md
# MAGIC # Tuning
# MAGIC
# MAGIC Searches a classifier's learning rate and weight decay on sample digits. Each trial is an
# MAGIC ordinary run on all the workers, and a child of the search's MLflow run. Poor trials stop
# MAGIC early.

# COMMAND ----------

# MAGIC %pip install --quiet "..[tune]"

# COMMAND ----------

dbutils.library.restartPython()

# COMMAND ----------

import shlex

import dbx_lib

dbutils.widgets.text("folder", "/Volumes/main/default/dbx_lib/tuning", "Folder")
dbutils.widgets.text("examples", "1600", "Training pictures")
dbutils.widgets.text("trials", "10", "Trials in all")
dbutils.widgets.text("workers", "2", "Workers: one for each GPU")
dbutils.widgets.text("overrides", "", "Changes, such as epochs=3 seed=1")

get = dbutils.widgets.get
workers = int(get("workers"))
overrides = shlex.split(get("overrides"))

# COMMAND ----------

folder = get("folder")
digits = dbx_lib.sample_data(f"{folder}/data", "classification", examples=int(get("examples")))
experiment = digits | {
    "name": "dbx-lib-tuning",
    "model": {"name": "resnet18", "width": 0.25},
    "optimizer": {"name": "adamw", "schedule": "cosine"},
    "global_batch_size": 32,
    "epochs": 3,
}
ranges = {
    "optimizer.learning_rate": {"low": 1e-4, "high": 1e-1, "log": True},
    "optimizer.weight_decay": [0.0, 0.01, 0.1],
}

# COMMAND ----------

# MAGIC %md
# MAGIC Run this again to go on after an interruption, or with more trials.

# COMMAND ----------

search = dbx_lib.tune(
    experiment,
    f"{folder}/search",
    search=ranges,
    trials=int(get("trials")),
    workers=workers,
    overrides=overrides,
)
search

# COMMAND ----------

# MAGIC %md
# MAGIC The best settings are an experiment file, which a job can take as it is. The best trial is a
# MAGIC run, which can be evaluated or registered. `dbx_lib.compare` says whether its lead over
# MAGIC another trial is more than noise.

# COMMAND ----------

search.best_experiment, search.best["run_dir"]
