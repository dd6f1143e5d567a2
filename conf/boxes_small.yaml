# A detector on a fine-tuned ConvNeXt, for a CPU. Set BOXES to a folder in Pascal VOC's layout, such as
# BCCD's blood cells. Score it with `dbx-lib evaluate RUN_DIR --split test`.
name: boxes-small
task: detection
model:
  name: detector
  backbone: convnext_atto
  weights: pretrained
  head_channels: 64
image_size: [352, 480]
train_data: {type: voc, path: "${env:BOXES}", list: "${env:BOXES}/ImageSets/Main/train.txt"}
validation_data: {type: voc, path: "${env:BOXES}", list: "${env:BOXES}/ImageSets/Main/val.txt"}
test_data: {type: voc, path: "${env:BOXES}", list: "${env:BOXES}/ImageSets/Main/test.txt"}
augment: [random_flip, random_vertical_flip]  # a microscope's pictures have no up
optimizer:
  name: adamw
  learning_rate: 0.002
  weight_decay: 0.05
  backbone_rate_factor: 0.15
  schedule: {name: cosine, warmup_epochs: 1}
global_batch_size: 4
epochs: 12
monitor: val_ap
loader: {cache: memory}
mlflow: {experiment: boxes}
