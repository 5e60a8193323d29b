# sky jobs launch scripts/sky.yaml --env BUCKET=my-bucket --env JOB='recipe=qlora_llama7b data.path=rows.jsonl'
# Run it from the checkout, which is uploaded. docs/clusters.md has the rest.
name: retort
workdir: .

resources:
  accelerators: A100:1
  use_spot: true
  job_recovery:
    recover_on_exit_codes: [75]

envs:
  BUCKET: change-this-bucket-name  # SkyPilot makes it, and names are unique across a cloud
  JOB: recipe=qlora_llama7b

secrets:
  HF_TOKEN: ""  # --secret HF_TOKEN takes yours from the environment
  WANDB_API_KEY: ""

file_mounts:
  /bucket:
    name: ${BUCKET}
    mode: MOUNT  # a file is in the bucket once it is closed, which MOUNT_CACHED doesn't promise

setup: |
  set -e
  uv venv --python 3.15 --allow-existing ~/retort-env
  uv pip install --python ~/retort-env --constraint constraints.txt .

run: |
  set -e
  source ~/retort-env/bin/activate
  export WANDB_DIR=~ RETORT_NODES=$SKYPILOT_NUM_NODES RETORT_NODE=$SKYPILOT_NODE_RANK
  export MASTER_ADDR=$(head -n 1 <<<"$SKYPILOT_NODE_IPS") MASTER_PORT=29500
  mkdir -p /bucket/runs
  ln -sfnT /bucket/runs runs
  set -f  # JOB is split at spaces, and its patterns are left for Retort
  retort cache_dir=/bucket/cache $JOB
