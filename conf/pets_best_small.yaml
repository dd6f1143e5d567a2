# A U-Net on a frozen DINOv2, for the Oxford-IIIT Pet photos on a CPU. Set PETS to the folder that
# holds images/ and annotations/. Trimaps store 1 (pet), 2 (background) and 3 (outline).
# Score it with `dbx-lib evaluate RUN_DIR --split test`.
name: pets-best-small
task: {type: segmentation, num_classes: 3, ignore_label: null}
model:
  name: unet
  backbone: dinov2_small
  weights: pretrained
  freeze_backbone: true
  head_channels: 64
image_size: 224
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
augment: [random_flip]  # the features of both sides are kept, if they fit in memory
loss: [cross_entropy, lovasz]
optimizer:
  name: adamw
  learning_rate: 0.004
  schedule: {name: cosine, warmup_epochs: 1}
global_batch_size: 8
epochs: 12
monitor: val_miou
mlflow: {experiment: pets}
