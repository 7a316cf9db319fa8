# A node runs on each machine with the label aenv/node=true. Its guests are processes of its
# container and die with it, so a pod that is told to stop first moves them to other nodes.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0} # two pods cannot share a home
  minReadySeconds: 10
  selector:
    matchLabels: &labels
      app.kubernetes.io/component: node
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        aenv/node: "true"
      tolerations:
        - {key: aenv/node, operator: Exists, effect: NoSchedule}
      priorityClassName: aenv-node
      # AENV_DRAIN_ON_STOP, and then time to pause whatever could not be moved.
      terminationGracePeriodSeconds: 1200
      containers:
        - name: node
          image: localhost/aenv
          args: [serve]
          envFrom:
            - configMapRef: {name: cluster}
            - configMapRef: {name: node}
            - secretRef: {name: store-key, optional: true}
          env:
            - name: AENV_ADVERTISE
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
            - {name: cluster, containerPort: 8001}
            - {name: p2p, containerPort: 8002}
          # A first start builds the base template.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          # A restart may cost every running sandbox, so only five minutes of silence cause one.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          # With no limit, guests may fill the machine. With a limit on memory, admission keeps within it.
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            privileged: true
          volumeMounts:
            - {name: home, mountPath: /var/lib/aenv}
            - {name: dev, mountPath: /dev} # where ublk's devices appear
            - {name: secret, mountPath: /etc/aenv, readOnly: true}
      volumes:
        - name: home
          hostPath: {path: /var/lib/aenv, type: DirectoryOrCreate}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: secret
          secret: {secretName: cluster-secret}
---
# The kubelet gives no time to a pod that it evicts for want of memory, so a node is to be its last choice.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: aenv-node
value: 1000000000
description: aenv's nodes, whose running sandboxes die with their pods
---
# A DaemonSet has no scale, so its budget can only be a number of pods to keep. A drain needs one to move to.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: node
spec:
  minAvailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: node
