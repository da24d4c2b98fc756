# Run `prefect deploy --all` in this folder, after `prefect work-pool create builders --type process`.
name: shop

build:
  - prefect.deployments.steps.run_shell_script:
      id: folder
      script: pwd
      stream_output: false

# Workers on other machines would use prefect.deployments.steps.git_clone, and MongoDB stores.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ folder.stdout }}"

deployments:
  - name: nightly
    entrypoint: shop.py:multiply
    work_pool:
      name: builders
    schedules:
      - cron: "0 3 * * *"
        timezone: Europe/Paris
    parameters:
      multiplier: 3
    # One run at a time. Another waits for its turn.
    concurrency_limit:
      limit: 1
      collision_strategy: ENQUEUE
