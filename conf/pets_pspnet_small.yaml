# PSPNet on the Oxford-IIIT Pet photos. Set PETS to the folder that holds images/ and annotations/.
# Trimaps store 1 (pet), 2 (background) and 3 (outline); all three are scored.
# Score it with `dbx-lib evaluate RUN_DIR --split test`.
name: pets-pspnet-small
task: {type: segmentation, num_classes: 3, ignore_label: null}
model:
  name: pspnet
  backbone: resnet18
  weights: imagenet
  head_channels: 128
image_size: 128
train_data:
  type: mask_folder
  images: ${env:PETS}/images
  masks: ${env:PETS}/annotations/trimaps
  list: ${env:PETS}/annotations/trainval.txt
  label_offset: -1
validation_fraction: 0.1
test_data:
  type: mask_folder
  images: ${env:PETS}/images
  masks: ${env:PETS}/annotations/trimaps
  list: ${env:PETS}/annotations/test.txt
  label_offset: -1
augment:
  - {name: random_flip}
  - {name: random_scale, min: 0.9, max: 1.3}
optimizer:
  name: adamw
  learning_rate: 0.0025  # high, since these pretrained kernels are ten times the usual size
  schedule: {name: cosine, warmup_epochs: 1}
global_batch_size: 8
epochs: 20
monitor: val_miou
mlflow: {experiment: pets}
