# A 128 KiB BIOS for Bochs: it enters 64-bit mode, turns on AVX-512, and calls the address at 0x100000.
    .org 0x10000
    .code16
reset:
    lgdtl %cs:table - reset     # protected mode, with a data segment of 4 GiB
    mov $0x23, %eax
    mov %eax, %cr0
    mov $16, %ax
    mov %ax, %ds

    mov $0x100000, %ebx         # Bochs 2.7 loads a RAM image into blocks that it only assigns as they are touched
1:  mov (%ebx), %eax
    add $0x1000, %ebx
    cmp $0x8000000, %ebx
    jne 1b

    mov $0x1000, %di
1:  movb $0, (%di)
    inc %di
    cmp $0x4000, %di
    jne 1b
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
    mov $0x80000023, %eax       # paging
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
    .quad 0, 0x00209B0000000000, 0x00CF93000000FFFF
table:
    .word 23
    .long 0xF0000 + segments - reset

    .org 0x1FFF0
    .code16
    ljmp $0xF000, $0
    .org 0x20000
