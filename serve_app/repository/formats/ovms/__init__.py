"""The repositories of OpenVINO Model Server, presented as Triton's are."""
