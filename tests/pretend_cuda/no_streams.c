/* Loaded before torch, these make autograd see no accelerator, so it asks for no CUDA stream.
   They are at::accelerator::isAccelerator and getAccelerator. */
_Bool _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(char type) { return 0; }
short _ZN2at11accelerator14getAcceleratorEb(_Bool checked) { return 0; }
