# A 128 KiB BIOS for Bochs: it enters 64-bit mode, turns on AVX-512, and calls the address at 0x100000.
    .org 0x10000
    .code16
reset:
    mov $0x2003, %eax           # three levels of page tables map the first GiB as it is
    mov %eax, 0x1000
    movl $0x3003, 0x2000
    mov $0x3000, %di
    mov $0x83, %eax
1:  mov %eax, (%di)
    add $0x200000, %eax
    add $8, %di
    cmp $0x4000, %di
    jne 1b
    mov $0x1000, %eax
    mov %eax, %cr3
    mov $0x40620, %eax          # PAE, SSE and XSAVE
    mov %eax, %cr4
    mov $0xC0000080, %ecx       # long mode
    rdmsr
    or $0x100, %eax
    wrmsr
    lgdtl %cs:table - reset
    mov $0x80000023, %eax       # paging and protection
    mov %eax, %cr0
    ljmpl $8, $0xF0000 + long - reset

    .code64
long:
    xor %ecx, %ecx
    xor %edx, %edx
    mov $0xE7, %eax             # every register of SSE, AVX and AVX-512
    xsetbv
    mov $0x1000000, %esp
    call *0x100000
    hlt

segments:
    .quad 0, 0x00209B0000000000
table:
    .word 15
    .long 0xF0000 + segments - reset

    .org 0x1FFF0
    .code16
    ljmp $0xF000, $0
    .org 0x20000
