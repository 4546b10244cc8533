"""RAPiD-Seg, PVP and the joint network that combines them, as plain `nn.Module`s."""

from ringvox.models.backbones import Backbone
from ringvox.models.backbones.litept import LitePT
from ringvox.models.backbones.unet import UNet
from ringvox.models.joint.network import Joint
from ringvox.models.network import Network, OccupancyNetwork, SegmentationNetwork
from ringvox.models.pvp.head import OccupancyHead
from ringvox.models.pvp.network import PVP
from ringvox.models.rapid_seg.network import RapidSeg

__all__ = [
    "PVP",
    "Backbone",
    "Joint",
    "LitePT",
    "Network",
    "OccupancyHead",
    "OccupancyNetwork",
    "RapidSeg",
    "SegmentationNetwork",
    "UNet",
]
