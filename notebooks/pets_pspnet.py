# Databricks notebook source
# MAGIC %md
# MAGIC # PSPNet on pet photos, through HorovodRunner
# MAGIC
# MAGIC Trains on Oxford-IIIT Pet (Parkhi, Vedaldi, Zisserman and Jawahar, 2012) with checkpoints on
# MAGIC DBFS, then reloads and evaluates. Unpack its `images` and `annotations` into **Data** first.
# MAGIC
# MAGIC HorovodRunner needs Runtime 15.4 ML. On a later one, choose the launcher `spark-barrier`. In
# MAGIC a workspace without a DBFS root, make **Run folder** a Volume.
# MAGIC
# MAGIC For better masks than PSPNet's, make **Experiment** `../conf/pets_best_small.yaml`, which is
# MAGIC a U-Net on DINOv2.

# COMMAND ----------

# MAGIC %pip install --quiet ..

# COMMAND ----------

dbutils.library.restartPython()

# COMMAND ----------

import os
import shlex

import dbx_lib

dbutils.widgets.text("data", "/Volumes/main/default/dbx_lib/oxford-iiit-pet", "Data")
dbutils.widgets.text("experiment", "../conf/pets_pspnet_small.yaml", "Experiment")
dbutils.widgets.text("run_dir", "dbfs:/ml/dbx_lib/pets", "Run folder")
dbutils.widgets.text("workers", "2", "Workers: one for each GPU")
launchers = ["auto", "horovod-runner", "horovod-spark", "spark-barrier", "local"]
dbutils.widgets.dropdown("launcher", "horovod-runner", launchers, "Launcher")
dbutils.widgets.text("overrides", "", "Changes, such as epochs=3 seed=1")

get = dbutils.widgets.get
cluster = {"workers": int(get("workers")), "launcher": get("launcher")}
overrides = shlex.split(get("overrides"))

# COMMAND ----------

# MAGIC %md
# MAGIC The experiment is the file that the scheduled job takes. It finds the photos through `PETS`.

# COMMAND ----------

os.environ["PETS"] = get("data")
experiment, run_dir = get("experiment"), get("run_dir")
dbx_lib.check(experiment, output=f"{run_dir}-check", overrides=overrides)

# COMMAND ----------

# MAGIC %md
# MAGIC If a spot machine is lost, the run is launched again from its last checkpoint.

# COMMAND ----------

dbx_lib.train(experiment, run_dir, overrides=overrides, max_restarts=2, **cluster)

# COMMAND ----------

# MAGIC %md
# MAGIC From here on only the run folder is needed, so another notebook on another cluster would do.
# MAGIC A held-out tenth of the training data picked the best checkpoint, which is now scored on
# MAGIC the test list.

# COMMAND ----------

report = f"{run_dir}-report"
dbx_lib.evaluate(run_dir, split="test", output=report, **cluster)

# COMMAND ----------

# MAGIC %md
# MAGIC The model is plain Keras: RGB from 0 to 255 in, logits out. `dbx_lib.export` writes it for
# MAGIC TensorFlow Serving and MLflow, and with `format="onnx,tflite"` for other runtimes.

# COMMAND ----------

model = dbx_lib.load_model(run_dir)
model.input_shape, model.output_shape, model.count_params()
