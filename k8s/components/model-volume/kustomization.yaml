# Mounts the claim `manta-models` over /models in every pod.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/-
        value:
          name: models
          persistentVolumeClaim: {claimName: manta-models, readOnly: true}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/volumeMounts/-
        value: {name: models, mountPath: /models, readOnly: true}
# A patch cannot address every worker group, so each gets a copy of the head's volumes and mounts.
replacements:
  - source:
      kind: RayService
      fieldPath: spec.rayClusterConfig.headGroupSpec.template.spec.volumes
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.rayClusterConfig.workerGroupSpecs.*.template.spec.volumes]
  - source:
      kind: RayService
      fieldPath: spec.rayClusterConfig.headGroupSpec.template.spec.containers.0.volumeMounts
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.rayClusterConfig.workerGroupSpecs.*.template.spec.containers.0.volumeMounts]
