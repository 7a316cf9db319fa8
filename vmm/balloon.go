package vmm

// Balloon is the part of a VM that gives memory back.
type Balloon interface{}
