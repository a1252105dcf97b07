# Points the front door at today's GPU from a form on GitHub's Actions page. Copy it to .github/workflows/ of a
# private repository, whose self-hosted runner is on the front-door machine and has `metainfer` on its PATH.
#
# Variables: ENDPOINT_FILE (an absolute path); optionally AFTER_REFRESH (a command) and RECEIPT_ISSUE (a number).
# Secret, optionally: INFERENCE_API_KEY.
name: 刷新推理端点

on:
  workflow_dispatch:
    inputs:
      host:
        description: GPU 机器的地址（IP 或域名，可直接粘贴完整链接）
        type: string
        required: true
      port:
        description: 端口（地址里已有端口时可留空）
        type: string
        required: false
      scheme:
        description: 协议（地址里已有协议时以地址为准）
        type: choice
        options: [http, https]
        default: http
      confirm:
        description: 输入「刷新推理端点」才会写入；留空则只演练，不改动任何文件
        type: string
        required: false

permissions:
  issues: write

concurrency:
  group: refresh-endpoint

jobs:
  refresh:
    runs-on: [self-hosted, front-door]
    timeout-minutes: 5
    defaults:
      run:
        shell: bash
    steps:
      - name: 检查服务并刷新端点
        # An expression inside `run` would become part of the script, so what people type arrives in variables.
        env:
          FORM_HOST: ${{ inputs.host }}
          FORM_PORT: ${{ inputs.port }}
          FORM_SCHEME: ${{ inputs.scheme }}
          FORM_CONFIRM: ${{ inputs.confirm }}
          ENDPOINT_FILE: ${{ vars.ENDPOINT_FILE }}
          AFTER_REFRESH: ${{ vars.AFTER_REFRESH }}
          INFERENCE_API_KEY: ${{ secrets.INFERENCE_API_KEY }}
        run: |
          status=0
          # A dry run must not send the repository's secret to the host that was typed.
          case $FORM_CONFIRM in *刷新推理端点*) ;; *) export INFERENCE_API_KEY= ;; esac
          if [ -z "$ENDPOINT_FILE" ]; then
            receipt="刷新失败：请先在仓库变量 ENDPOINT_FILE 中填写端点文件的绝对路径。" status=1
          else
            # With `=`, a value that starts with a dash is still a value.
            receipt=$(metainfer endpoint refresh --host="$FORM_HOST" --port="$FORM_PORT" --scheme="$FORM_SCHEME" \
              --confirm="$FORM_CONFIRM" --file="$ENDPOINT_FILE" --after="$AFTER_REFRESH" \
              --key-env=INFERENCE_API_KEY) || status=$?
          fi
          # Indented, it is a code block, in which nothing is a link or a mention.
          printf '%s\n' "${receipt:-刷新失败：metainfer 未能运行，请查看本次运行的日志。}" |
            sed 's/^/    /' | tee "$RUNNER_TEMP/receipt.md" >>"$GITHUB_STEP_SUMMARY"
          exit "$status"

      - name: 把回执发到 issue
        if: ${{ !cancelled() && vars.RECEIPT_ISSUE != '' }}
        env:
          GH_TOKEN: ${{ github.token }}
          RECEIPT_ISSUE: ${{ vars.RECEIPT_ISSUE }}
        run: gh issue comment "$RECEIPT_ISSUE" --repo "$GITHUB_REPOSITORY" --body-file "$RUNNER_TEMP/receipt.md"
