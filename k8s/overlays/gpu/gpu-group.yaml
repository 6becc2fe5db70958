# A third worker group: the elastic CPU group, with a GPU in each pod.
- op: copy
  from: /spec/rayClusterConfig/workerGroupSpecs/1
  path: /spec/rayClusterConfig/workerGroupSpecs/-
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/2/groupName
  value: gpu
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/2/maxReplicas
  value: 4
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/2/template/spec/containers/0/resources
  value:
    requests: {cpu: "3", memory: 12Gi}
    limits: {memory: 12Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/2/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
