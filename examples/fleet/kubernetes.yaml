# Each pod is one machine: it races to learn a model, and then tunes it. docs/guides/fleet.md has the details.
# Set the three values that are marked, and then:
#
#     kubectl create secret generic metainfer-git --from-file=key=DEPLOY_KEY --from-file=known_hosts=KNOWN_HOSTS
#     kubectl apply --filename examples/fleet/kubernetes.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: metainfer
spec:
  completions: 3
  parallelism: 3
  backoffLimit: 6
  template:
    metadata:
      labels:
        app.kubernetes.io/name: metainfer
    spec:
      # A container that is restarted keeps /work, and resumes. A pod that is replaced is a new machine.
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        # The image's `nobody`, since ssh needs a user that /etc/passwd knows.
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      affinity:
        # Two tuners on one node would disturb each other's timings.
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: metainfer
      containers:
        - name: machine
          # MetaInfer has no image. This is Docker's own for Python, which has git and ssh.
          image: python:3.12-bookworm
          workingDir: /work
          command:
            - sh
            - -euc
            - |
              python -m pip install --quiet --user --no-warn-script-location "$FLEET_WHEEL"
              python -m metainfer join "$FLEET_REMOTE" "$METAINFER_WORKSPACE" --machine-id "$FLEET_MACHINE"
              python -m metainfer learn "$FLEET_MODEL" ${FLEET_REFERENCE:+--reference "$FLEET_REFERENCE"}
              exec python -m metainfer tune "$FLEET_MODEL" --rounds "$FLEET_ROUNDS"
          env:
            - name: FLEET_WHEEL # Set it: where you keep the wheel that docs/guides/install.md builds.
              value: https://files.example.com/metainfer-VERSION-cp310-abi3-PLATFORM.whl
            - name: FLEET_REMOTE # Set it.
              value: git@git.example.com:knowledge.git
            - name: FLEET_MODEL # Set it.
              value: distilbert/distilgpt2
            - name: FLEET_REFERENCE # A file from `metainfer reference`, on a volume that you add. distilgpt2 needs none.
              value: ""
            - name: FLEET_ROUNDS
              value: "10"
            - name: FLEET_MACHINE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: HOME
              value: /work
            - name: METAINFER_WORKSPACE
              value: workspace
            - name: GIT_SSH_COMMAND
              value: ssh -i /secrets/key -o IdentitiesOnly=yes -o UserKnownHostsFile=/secrets/known_hosts
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { cpu: "2", memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: work, mountPath: /work }
            - { name: git, mountPath: /secrets, readOnly: true }
      volumes:
        - name: work
          emptyDir: {}
        - name: git
          secret:
            secretName: metainfer-git
            defaultMode: 288 # 0440
