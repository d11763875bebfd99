// RUN: rockfuse opt %s --pass lower_to_llvm | FileCheck %s

// The same kernel becomes ROCDL or NVVM, by the module's target.

// CHECK: llvm.func @number{{.*}}rocdl.kernel
// CHECK: rocdl.workitem.id.x

module attributes {rock.options = {target = "gfx1100"}} {
  gpu.module @device {
    gpu.func @number(%out: !llvm.ptr<1>) kernel {
      %thread = gpu.thread_id x
      %0 = arith.index_cast %thread : index to i32
      llvm.store %0, %out : i32, !llvm.ptr<1>
      gpu.return
    }
  }
}

// -----

// CHECK: llvm.func @number{{.*}}nvvm.kernel
// CHECK: nvvm.read.ptx.sreg.tid.x

module attributes {rock.options = {target = "sm_90"}} {
  gpu.module @device {
    gpu.func @number(%out: !llvm.ptr<1>) kernel {
      %thread = gpu.thread_id x
      %0 = arith.index_cast %thread : index to i32
      llvm.store %0, %out : i32, !llvm.ptr<1>
      gpu.return
    }
  }
}
