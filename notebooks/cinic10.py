# Databricks notebook source
# MAGIC %md
# MAGIC # ResNet50V2 on CINIC-10
# MAGIC
# MAGIC Fine-tunes on CINIC-10 (Darlow, Crowley, Antoniou and Storkey, 2018), stored as TFRecords of
# MAGIC raw 32-pixel pictures under the keys `image` and `label`. **Data** holds the folders `train`
# MAGIC and `validation`, and may be an `s3://` URL. The recipe is `conf/cinic10_resnet50v2.yaml`.

# COMMAND ----------

# MAGIC %pip install --quiet ..

# COMMAND ----------

dbutils.library.restartPython()

# COMMAND ----------

import os
import shlex

import dbx_lib

dbutils.widgets.text("data", "/Volumes/main/default/dbx_lib/cinic10", "Data")
dbutils.widgets.text("folder", "/Volumes/main/default/dbx_lib/cinic10_resnet50v2", "Folder")
dbutils.widgets.text("workers", "2", "Workers: one for each GPU")
dbutils.widgets.text("overrides", "", "Changes, such as epochs=3 seed=1")

get = dbutils.widgets.get
workers = int(get("workers"))
overrides = shlex.split(get("overrides"))

# COMMAND ----------

# MAGIC %md
# MAGIC The recipe finds its data through SageMaker's variables, so the same file runs there.

# COMMAND ----------

os.environ["SM_CHANNEL_TRAIN"] = f"{get('data')}/train"
os.environ["SM_CHANNEL_VALIDATION"] = f"{get('data')}/validation"
recipe, folder = "recipe:cinic10_resnet50v2", get("folder")
dbx_lib.check(recipe, output=f"{folder}/check", overrides=overrides)

# COMMAND ----------

dbx_lib.train(recipe, f"{folder}/run", workers=workers, overrides=overrides)

# COMMAND ----------

# MAGIC %md
# MAGIC The report shows which classes are confused, and the examples that went worst.

# COMMAND ----------

dbx_lib.evaluate(f"{folder}/run", output=f"{folder}/report", workers=workers)
